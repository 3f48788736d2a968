/* shardwise.comm._core: the engine, as a Python type. It knows tensors only by their data_ptr(). */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <sys/mman.h>

#include "engine.h"

typedef struct {
    PyObject_HEAD
    Py_buffer segment;
    pid_t opened_in; /* 0 once closed. */
    Engine engine;
} EngineObject;

static PyObject *data_ptr_name;

/* A transfer is a capsule that owns its program and tensors. The engine holds a reference until it has retired. */
static void free_transfer(PyObject *capsule) {
    free(PyCapsule_GetPointer(capsule, NULL));
    Py_XDECREF(PyCapsule_GetContext(capsule));
}

/* Drops the engine's references to the transfers that have retired, and to their tensors. It needs the GIL. */
static void release_retired(EngineObject *self) {
    if (!self->engine.retired) return;
    for (Transfer *transfer = atomic_exchange(&self->engine.retired, NULL), *next; transfer; transfer = next) {
        next = transfer->next_retired;
        PyObject *capsule = transfer->owner, *held = PyCapsule_GetContext(capsule);
        PyCapsule_SetContext(capsule, NULL);
        Py_DECREF(capsule);
        Py_DECREF(held);
    }
}

/* Fills in the transfer's buffers from the tensors' data_ptr(). Returns false, with a Python error set, on failure. */
static bool find_buffers(Transfer *transfer, PyObject *tensors) {
    const Program *program = transfer->program;
    for (Py_ssize_t i = 0; i < 2 * program->spans; i++) {
        PyObject *pointer = PyObject_CallMethodNoArgs(PyList_GET_ITEM(tensors, i), data_ptr_name);
        if (!pointer) return false;
        transfer->buffers[i] = PyLong_AsVoidPtr(pointer);
        Py_DECREF(pointer);
        if (PyErr_Occurred()) return false;
    }
    for (int64_t member = 0; member < program->members; member++) {
        const Span *spans = transfer->rounds[0].sends[member].spans;
        for (const Span *span = spans; span < spans + program->spans; span++) {
            if (!span->bytes || transfer->buffers[span->buffer]) continue;
            PyErr_SetString(PyExc_TypeError, "a collective needs plain tensors, but this one has no memory of its own");
            return false;
        }
    }
    return true;
}

static PyObject *engine_start(EngineObject *self, PyObject *args) {
    PyObject *encoded, *tensors;
    if (!PyArg_ParseTuple(args, "SO!", &encoded, &PyList_Type, &tensors)) return NULL;
    const Program *program = (const Program *)PyBytes_AS_STRING(encoded);
    if (!self->opened_in) return PyErr_Format(PyExc_RuntimeError, "the engine is closed");
    if (PyList_GET_SIZE(tensors) != 2 * program->spans)
        return PyErr_Format(PyExc_ValueError, "this call takes %zd tensors", (Py_ssize_t)(2 * program->spans));
    Transfer *transfer = new_transfer(program);
    if (!transfer) return PyErr_NoMemory();
    PyObject *capsule = find_buffers(transfer, tensors) ? PyCapsule_New(transfer, NULL, free_transfer) : NULL;
    if (!capsule) {
        free(transfer);
        return NULL;
    }
    PyCapsule_SetContext(capsule, Py_NewRef(args));
    transfer->owner = Py_NewRef(capsule);
    Py_BEGIN_ALLOW_THREADS
    start_transfer(&self->engine, transfer);
    Py_END_ALLOW_THREADS
    release_retired(self);
    return capsule;
}

static bool parse_transfer(PyObject *object, Transfer **transfer) {
    *transfer = object == Py_None ? NULL : PyCapsule_GetPointer(object, NULL);
    return *transfer || object == Py_None;
}

static PyObject *engine_wait(EngineObject *self, PyObject *args) {
    PyObject *object;
    Transfer *transfer;
    double seconds;
    if (!PyArg_ParseTuple(args, "Od", &object, &seconds) || !parse_transfer(object, &transfer)) return NULL;
    bool done = transfer && transfer->done;
    if (!done) {
        Py_BEGIN_ALLOW_THREADS
        done = wait_for(&self->engine, transfer, seconds);
        Py_END_ALLOW_THREADS
    }
    release_retired(self);
    return PyBool_FromLong(done);
}

static PyObject *engine_awaited(EngineObject *self, PyObject *object) {
    Transfer *transfer;
    if (!parse_transfer(object, &transfer)) return NULL;
    PyObject *seats = PyList_New(0);
    for (int seat = 0; seats && seat < self->engine.seats; seat++) {
        pthread_mutex_lock(&self->engine.lock);
        bool awaited = holds_up(&self->engine, seat, transfer ? transfer->number : UINT64_MAX);
        pthread_mutex_unlock(&self->engine.lock);
        if (!awaited) continue;
        PyObject *number = PyLong_FromLong(seat);
        if (!number || PyList_Append(seats, number)) Py_CLEAR(seats);
        Py_XDECREF(number);
    }
    return seats;
}

static PyObject *engine_disagreement(EngineObject *self, PyObject *Py_UNUSED(none)) {
    Engine *engine = &self->engine;
    pthread_mutex_lock(&engine->lock);
    const Program *program = engine->disagreeing_program;
    pthread_mutex_unlock(&engine->lock);
    if (!program) Py_RETURN_NONE;
    return Py_BuildValue("NiN", PyUnicode_DecodeUTF8(program_text(program), program->text_bytes, "replace"),
                         engine->disagreeing_seat,
                         PyUnicode_DecodeUTF8(engine->disagreeing_text, engine->disagreeing_bytes, "replace"));
}

/* Whether this seat is reached over a socket. If not, a Python error is set. */
static bool is_far_seat(Engine *engine, int seat) {
    if (engine->links && seat >= 0 && seat < engine->seats && seat != engine->own) return true;
    PyErr_Format(PyExc_ValueError, "seat %d is not one that a socket leads to", seat);
    return false;
}

static PyObject *engine_connect(EngineObject *self, PyObject *args) {
    int seat, socket;
    if (!PyArg_ParseTuple(args, "ii", &seat, &socket) || !is_far_seat(&self->engine, seat)) return NULL;
    pthread_mutex_lock(&self->engine.lock);
    int error = connect_seat(&self->engine, seat, socket);
    pthread_mutex_unlock(&self->engine.lock);
    return (errno = error) ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}

static PyObject *engine_link_error(EngineObject *self, PyObject *args) {
    int seat;
    if (!PyArg_ParseTuple(args, "i", &seat) || !is_far_seat(&self->engine, seat)) return NULL;
    pthread_mutex_lock(&self->engine.lock);
    int error = self->engine.links[seat].error;
    pthread_mutex_unlock(&self->engine.lock);
    return PyLong_FromLong(error);
}

static void stop(EngineObject *self) {
    bool has_helper = self->opened_in == getpid(); /* A forked child has no helper thread to join. */
    self->opened_in = 0;
    if (!has_helper) return;
    close_engine(&self->engine);
    release_retired(self);
}

static PyObject *engine_close(EngineObject *self, PyObject *Py_UNUSED(none)) {
    stop(self);
    Py_RETURN_NONE;
}

static void engine_dealloc(EngineObject *self) {
    stop(self);
    free_engine(&self->engine);
    PyBuffer_Release(&self->segment);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *engine_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    EngineObject *self = (EngineObject *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    Engine *engine = &self->engine;
    PyObject *segment;
    if (PyArg_ParseTuple(args, "Oiind", &segment, &engine->seats, &engine->own, &engine->ring_bytes,
                         &engine->spin_seconds) &&
        (segment == Py_None || !PyObject_GetBuffer(segment, &self->segment, PyBUF_WRITABLE))) {
        bool fits = segment == Py_None || (size_t)self->segment.len >= segment_bytes(engine->seats, engine->ring_bytes);
        if (!(errno = fits ? open_engine(engine, self->segment.buf) : EINVAL)) {
            self->opened_in = getpid();
            return (PyObject *)self;
        }
        PyErr_SetFromErrno(PyExc_OSError);
    }
    Py_DECREF(self);
    return NULL;
}

static PyMethodDef engine_methods[] = {
    {"start", (PyCFunction)engine_start, METH_VARARGS, "start(program, tensors) -> transfer; never waits for a peer"},
    {"wait", (PyCFunction)engine_wait, METH_VARARGS, "wait(transfer or None for all, seconds) -> whether it is done"},
    {"awaited", (PyCFunction)engine_awaited, METH_O, "awaited(transfer or None) -> the seats that hold it up"},
    {"disagreement", (PyCFunction)engine_disagreement, METH_NOARGS, "None, or (own call, seat, that seat's call)"},
    {"connect", (PyCFunction)engine_connect, METH_VARARGS, "connect(seat, descriptor): the socket that leads there"},
    {"link_error", (PyCFunction)engine_link_error, METH_VARARGS, "link_error(seat) -> why its socket ended, or 0"},
    {"close", (PyCFunction)engine_close, METH_NOARGS, "Abandon every open transfer."},
    {NULL},
};

static PyTypeObject engine_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "shardwise.comm._core.Engine",
    .tp_doc = "Engine(segment or None for sockets, seats, own seat, ring bytes, spin seconds)",
    .tp_basicsize = sizeof(EngineObject),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = engine_new,
    .tp_dealloc = (destructor)engine_dealloc,
    .tp_methods = engine_methods,
};

static PyObject *core_segment_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
    int seats;
    Py_ssize_t ring_bytes;
    if (!PyArg_ParseTuple(args, "in", &seats, &ring_bytes)) return NULL;
    return PyLong_FromSize_t(segment_bytes(seats, ring_bytes));
}

static PyObject *core_prefer_huge_pages(PyObject *Py_UNUSED(module), PyObject *args) {
    const unsigned long long mask = (2 << 20) - 1;
    unsigned long long start, bytes;
    if (!PyArg_ParseTuple(args, "KK", &start, &bytes)) return NULL;
    uintptr_t first = (start + mask) & ~mask, end = (start + bytes) & ~mask;
    if (first < end) madvise((void *)first, end - first, MADV_HUGEPAGE);
    Py_RETURN_NONE;
}

static PyMethodDef core_functions[] = {
    {"prefer_huge_pages", core_prefer_huge_pages, METH_VARARGS, "prefer_huge_pages(address, bytes): a hint"},
    {"segment_bytes", core_segment_bytes, METH_VARARGS, "segment_bytes(seats, ring bytes) -> the size to map"},
    {NULL},
};

static PyModuleDef core_module = {PyModuleDef_HEAD_INIT, .m_name = "_core", .m_size = -1, .m_methods = core_functions};

PyMODINIT_FUNC PyInit__core(void) {
    if (!(data_ptr_name = PyUnicode_InternFromString("data_ptr"))) return NULL;
    PyObject *module = PyModule_Create(&core_module);
    if (module && PyModule_AddType(module, &engine_type)) Py_CLEAR(module);
    return module;
}

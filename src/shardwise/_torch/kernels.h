// Makes Python functions of generated kernels, which take tensors' addresses and numbers. `methods` follows them.

#include <Python.h>

#include <stdexcept>
#include <utility>

namespace shardwise {

extern PyMethodDef methods[] __attribute__((visibility("hidden")));
static void* (*address_of)(PyObject* tensor);

template <typename T>
static T argument(PyObject* given) {
    if constexpr (std::is_pointer_v<T>) {
        return static_cast<T>(address_of(given));
    } else if constexpr (std::is_floating_point_v<T>) {
        return PyFloat_AsDouble(given);
    } else {
        return PyLong_AsLongLong(given);
    }
}

template <typename... T, size_t... Index>
static void apply(void (*kernel)(T...), PyObject* const* given, std::index_sequence<Index...>) {
    [](auto kernel, T... arguments) {
        if (!PyErr_Occurred()) kernel(arguments...);
    }(kernel, argument<T>(given[Index])...);
}

template <typename... T>
static PyObject* call(void (*kernel)(T...), PyObject* const* given, Py_ssize_t count) {
    try {
        if (count != sizeof...(T)) throw std::runtime_error("a kernel was given the wrong number of arguments");
        apply(kernel, given, std::index_sequence_for<T...>());
    } catch (const std::exception& error) {
        PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return PyErr_Occurred() ? nullptr : Py_NewRef(Py_None);
}

template <auto Kernel>
static PyMethodDef method(const char* name) {
    auto function = +[](PyObject*, PyObject* const* given, Py_ssize_t count) { return call(Kernel, given, count); };
    return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function)), METH_FASTCALL, nullptr};
}

// The kernels by name.
extern "C" __attribute__((visibility("default"))) PyObject* shardwise_kernels(void* (*reader)(PyObject*)) {
    address_of = reader;
    PyObject* kernels = PyDict_New();
    for (PyMethodDef* entry = methods; kernels && entry->ml_name; entry++) {
        PyObject* function = PyCFunction_New(entry, nullptr);
        if (!function || PyDict_SetItemString(kernels, entry->ml_name, function)) Py_CLEAR(kernels);
        Py_XDECREF(function);
    }
    return kernels;
}

}  // namespace shardwise

// Four "cuda" devices in host memory, for the CPU build of torch. Each operator is run by its CPU kernel.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

namespace {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr DeviceIndex kDeviceCount = 4;
thread_local DeviceIndex current_index = 0;  // As in CUDA, each thread has its own.

// There is one stream, and its work is always done.
struct DeviceGuard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  Device getDevice() const override { return {c10::kCUDA, current_index}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    current_index = device.has_index() ? device.index() : current_index;
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
};

// A tensor on `device` that shares the memory of `tensor`.
Tensor relabelled(const Tensor& tensor, Device device) {
  auto* owner = new c10::Storage(tensor.storage());
  c10::DataPtr memory(owner->mutable_data(), owner, [](void* held) { delete static_cast<c10::Storage*>(held); }, device);
  c10::Storage storage(c10::Storage::use_byte_size_t(), owner->nbytes(), std::move(memory), c10::GetCPUAllocator(), true);
  c10::DispatchKeySet keys(device.is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA);
  keys = keys | (tensor.key_set() & c10::DispatchKeySet(c10::DispatchKey::ZeroTensor));
  Tensor result = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return result;
}

// One operator's arguments on their way to the CPU's kernel, and its results on their way back.
class Crossing {
 public:
  void move_argument(c10::IValue& argument) {
    if (argument.isDevice() && argument.toDevice().is_cuda()) {
      device_ = argument.toDevice().has_index() ? argument.toDevice() : Device(c10::kCUDA, current_index);
      argument = Device(c10::kCPU);
    } else if (argument.isOptionalTensorList() && !argument.isTensorList()) {  // Indices, which may be on the host.
      c10::List<std::optional<Tensor>> moved;
      for (std::optional<Tensor> index : argument.toOptionalTensorList()) {
        moved.push_back(index && index->is_cuda() ? to_host(*index) : index);
      }
      argument = moved;
    } else {
      map_tensors(argument, [this](const Tensor& tensor) { return to_host(tensor); });
    }
  }

  void move_result(c10::IValue& result) {
    map_tensors(result, [this](const Tensor& tensor) { return from_host(tensor); });
  }

  // A kernel may have resized an `out` argument.
  void follow_resizes() {
    for (auto& [original, twin] : twins_) {
      if (original.sizes() != twin.sizes() || original.storage().data() != twin.storage().data()) {
        auto* impl = original.unsafeGetTensorImpl();
        impl->set_storage_keep_dtype(relabelled(twin, original.device()).storage());
        impl->set_sizes_and_strides(twin.sizes(), twin.strides(), twin.storage_offset());
      }
    }
  }

  bool mixes_devices = false;

 private:
  template <typename Change>
  static void map_tensors(c10::IValue& value, Change change) {
    if (value.isTensor()) {
      value = change(value.toTensor());
    } else if (value.isTensorList()) {
      c10::List<Tensor> changed;
      for (Tensor tensor : value.toTensorList()) changed.push_back(change(tensor));
      value = changed;
    }
  }

  Tensor to_host(const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    if (!tensor.is_cuda()) {
      mixes_devices |= tensor.dim() > 0;
      twins_.emplace_back(tensor, tensor);
    } else {
      mixes_devices |= device_ && *device_ != tensor.device();
      device_ = tensor.device();
      twins_.emplace_back(tensor, relabelled(tensor, c10::kCPU));
    }
    return twins_.back().second;
  }

  Tensor from_host(const Tensor& tensor) const {
    for (auto& [original, twin] : twins_) {
      if (twin.is_same(tensor)) return original;
    }
    return tensor.defined() ? relabelled(tensor, *device_) : tensor;
  }

  std::optional<Device> device_;
  std::vector<std::pair<Tensor, Tensor>> twins_;
};

bool only_looks_at_memory(const c10::FunctionSchema& schema) {
  auto is_view = [](const c10::Argument& result) { return result.alias_info() && !result.alias_info()->isWrite(); };
  const auto& results = schema.returns();
  return schema.name() == "aten::set_" || schema.name() == "aten::is_set_to" ||
         std::any_of(results.begin(), results.end(), is_view);
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  if (only_looks_at_memory(schema)) return op.callBoxedForDispatchKey(c10::DispatchKey::CPU, *stack);
  Crossing crossing;
  for (auto at = stack->end() - schema.arguments().size(); at != stack->end(); ++at) crossing.move_argument(*at);
  TORCH_CHECK(!crossing.mixes_devices || schema.name() == "aten::copy_",
              "Expected all tensors to be on the same device, in ", schema.name());
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  crossing.follow_resizes();
  for (auto at = stack->end() - schema.returns().size(); at != stack->end(); ++at) crossing.move_result(*at);
}

}  // namespace

extern "C" int current_device() { return current_index; }
extern "C" void set_device(int index) { current_index = index; }

C10_REGISTER_GUARD_IMPL(CUDA, DeviceGuard);

namespace at {
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDeviceCount; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>()); }

// These have one kernel for all devices, which would look for CUDA code itself.
TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  for (const char* name : {"copy_", "convolution", "convolution_backward", "native_group_norm"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
}

TORCH_LIBRARY(hostcuda, library) {
  library.def("on_host", [](const Tensor& tensor) { return tensor.is_cuda() ? relabelled(tensor, c10::kCPU) : tensor; });
}

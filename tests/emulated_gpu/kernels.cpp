// Each CUDA kernel is the CPU's, run on CPU tensors that lie in the same memory, under CUDA's rules.
#include "runtime.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

namespace gpu {
using at::Tensor;

template <class F>
IValue map_tensors(const IValue& value, F f) {
  if (value.isTensor()) return value.toTensor().defined() ? f(value.toTensor()) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), f));
  return list;
}

void take_shape(const Tensor& tensor, const Tensor& like) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
}

Tensor tensor_on(Storage storage, const Tensor& like) {
  DispatchKeySet keys(storage.device().is_cpu() ? DispatchKey::CPU : DispatchKey::CUDA);
  Tensor tensor = at::detail::make_tensor<TensorImpl>(std::move(storage), keys, like.dtype());
  take_shape(tensor, like);
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

checker::Access access_of(const Tensor& tensor, checker::Moment moment, bool writes) {
  int64_t last = 0;
  for (int dim = 0; dim < tensor.dim(); dim++) last += (tensor.size(dim) - 1) * tensor.stride(dim);
  char* start = (char*)tensor.const_data_ptr();
  return {moment, start, start + (tensor.numel() ? last + 1 : 0) * tensor.itemsize(), writes};
}

// One kernel's tensors on the GPU, and their twins on the CPU.
struct Twins {
  std::vector<std::pair<Tensor, Tensor>> tensors;
  std::vector<std::pair<Storage, Storage>> storages;

  Tensor on_cpu(const Tensor& tensor) {
    for (auto& [gpu, cpu] : tensors)
      if (gpu.is_same(tensor)) return cpu;
    const Storage& storage = tensor.storage();
    auto known = std::ranges::find_if(storages, [&](auto& pair) { return pair.first.is_alias_of(storage); });
    if (known == storages.end()) {
      DataPtr memory((void*)storage.data(), Device(kCPU));
      Storage twin({}, storage.nbytes(), std::move(memory), GetDefaultCPUAllocator(), true);
      known = storages.emplace(known, storage, twin);
    }
    return tensors.emplace_back(tensor, tensor_on(known->second, tensor)).second;
  }

  Tensor on_gpu(const Tensor& tensor) {
    for (auto& [gpu, cpu] : tensors)
      if (cpu.is_same(tensor)) return gpu;
    for (auto& [gpu, cpu] : storages)
      if (cpu.is_alias_of(tensor.storage())) return tensor_on(gpu, tensor);
    Storage storage({}, tensor.storage().nbytes(), moved(tensor.storage()), &device_memory, true);
    return tensor_on(storages.emplace_back(storage, tensor.storage()).first, tensor);
  }

  // A kernel may resize its `out`.
  void follow() {
    for (auto& [gpu, cpu] : storages) {
      if (gpu.data() == cpu.data()) continue;
      gpu.set_data_ptr_noswap(moved(cpu));
      gpu.set_nbytes(cpu.nbytes());
    }
    for (auto& [gpu, cpu] : tensors)
      if (gpu.sizes() != cpu.sizes() || gpu.strides() != cpu.strides()) take_shape(gpu, cpu);
  }

  static DataPtr moved(const Storage& cpu) {
    return device_memory.adopt(cpu.set_data_ptr(DataPtr((void*)cpu.data(), Device(kCPU))), cpu.nbytes());
  }
};

void run_on_cpu(const OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

// Whether CUDA takes this argument from the host, and whether the host then waits for its upload.
enum class FromHost { kRefused, kFree, kWaits };
FromHost from_host(std::string_view op, std::string_view argument, const Tensor& tensor, bool is_written) {
  if (argument == "indices" && op.find("index") != op.npos) return tensor.dim() ? FromHost::kWaits : FromHost::kFree;
  if (tensor.dim() || is_written || op.starts_with("aten::_fused_")) return FromHost::kRefused;
  return op == "aten::where" ? FromHost::kWaits : FromHost::kFree;
}

void kernel(const OperatorHandle& op, Stack* stack) {
  const FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  const size_t first = stack->size() - schema.arguments().size();
  bool waits = op.hasTag(at::Tag::data_dependent_output) ||
               (op.hasTag(at::Tag::dynamic_output_shape) && name != "aten::index");
  Twins twins;
  std::optional<Device> device;
  std::vector<std::pair<Tensor, bool>> used;
  IValue* generator = nullptr;
  for (size_t i = first; i < stack->size(); i++) {
    const Argument& argument = schema.arguments()[i - first];
    const bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    IValue& value = (*stack)[i];
    if (value.isDevice()) device = Device(kCUDA, index_of(value.toDevice())), value = Device(kCPU);
    if (argument.name() == "generator") generator = &value;
    if (argument.name() == "output_size" && !value.isNone()) waits = false;
    value = map_tensors(value, [&](const Tensor& tensor) {
      waits |= argument.name() == "indices" && tensor.scalar_type() == kBool;
      FromHost rule = tensor.is_cpu() ? from_host(name, argument.name(), tensor, is_written) : FromHost::kRefused;
      waits |= rule == FromHost::kWaits;
      if (rule != FromHost::kRefused) return tensor;
      TORCH_CHECK(tensor.is_cuda() && device.value_or(tensor.device()) == tensor.device(),
                  "Expected all tensors to be on the same device, but ", argument.name(), " of ", name, " is on ",
                  tensor.device());
      device = tensor.device();
      used.emplace_back(tensor, is_written);
      return twins.on_cpu(tensor);
    });
  }
  DeviceGuard on_device(device.value());
  if (generator) {
    at::Generator given = generator->isNone() ? default_generators[current] : generator->toGenerator();
    TORCH_CHECK(given.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
    *generator = given.get<Philox>()->for_kernel();
  }
  {
    impl::ExcludeDispatchKeyGuard plain(autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset);
    run_on_cpu(op, stack);
  }
  twins.follow();
  for (size_t i = first; i < stack->size(); i++)
    (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& tensor) {
      return used.emplace_back(twins.on_gpu(tensor), true).first;
    });
  Checking checking;
  const checker::Moment moment = checker::enqueue(current_key(current), name.c_str());
  for (auto& [tensor, writes] : used) checker::access(access_of(tensor, moment, writes));
  if (waits) host_waits(checker::clocks[moment.stream]);
}

Tensor& copy_(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_meta() || !to.numel()) return to;
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (from._is_zerotensor()) return to.zero_();
  const Tensor& far = to.is_cuda() ? from : to;
  const int64_t stream = current_key(from.is_cuda() ? from.get_device() : to.get_device());
  const int64_t target = to.is_cuda() ? current_key(to.get_device()) : stream;
  Twins twins;
  Tensor cpu_to = to.is_cuda() ? twins.on_cpu(to) : to, cpu_from = from.is_cuda() ? twins.on_cpu(from) : from;

  Checking checking;
  checker::join(checker::clocks[stream], checker::clocks[target]);  // Between two GPUs, each waits for the other.
  const checker::Moment moment = checker::enqueue(stream, "a copy");
  checker::join(checker::clocks[target], checker::clocks[stream]);
  checker::access(access_of(from, moment, false));
  checker::access(access_of(to, moment, true));
  // A strided tensor on the host goes by way of a copy that is not pinned.
  checker::Block* pinned = far.is_cpu() ? checker::block_at(far.const_data_ptr()) : nullptr;
  if (!far.is_non_overlapping_and_dense()) pinned = nullptr;
  if (pinned) checker::reveal(*pinned);
  {
    impl::ForceDispatchKeyGuard plain(default_included_set, autograd_dispatch_keyset_with_ADInplaceOrView);
    cpu_to.copy_(cpu_from);
  }
  if (pinned) {
    const bool keeps_block = far.storage().data_ptr().get_deleter() == Memory::release;
    pinned->copies.push_back({access_of(far, moment, to.is_cpu()), keeps_block});
    checker::conceal(*pinned);
  }
  if (far.is_cpu() && (!non_blocking || (to.is_cpu() && !pinned))) host_waits(checker::clocks[stream]);
  return to;
}

Tensor empty(IntArrayRef shape, std::optional<ScalarType> dtype, std::optional<Layout>, std::optional<Device> device,
             std::optional<bool> is_pinned, std::optional<MemoryFormat> format) {
  TORCH_CHECK(!is_pinned.value_or(false), "Only dense CPU tensors can be pinned");
  DeviceGuard on_device(device.value());
  const DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_generic(shape, &device_memory, keys, dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef shape, IntArrayRef strides, std::optional<ScalarType> dtype, std::optional<Layout>,
                     std::optional<Device> device, std::optional<bool>) {
  DeviceGuard on_device(device.value());
  const DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_strided_generic(shape, strides, &device_memory, keys, dtype_or_default(dtype));
}

// Autograd's zeros that have no memory.
Tensor zeros_without_memory(IntArrayRef shape, std::optional<ScalarType> dtype, std::optional<Layout>,
                            std::optional<Device> device, std::optional<bool>) {
  at::native::ZeroTensorAllocator allocator({kCUDA, index_of(device.value())});
  const DispatchKeySet keys = DispatchKeySet(DispatchKey::CUDA) | DispatchKeySet(DispatchKey::ZeroTensor);
  return at::detail::empty_generic(shape, &allocator, keys, dtype_or_default(dtype), std::nullopt);
}

// The CPU's kernel would draw from the CPU's generator.
std::tuple<Tensor, Tensor> native_dropout(const Tensor& x, double p, std::optional<bool> trains) {
  const double kept = trains.value_or(true) ? 1 - p : 1;
  Tensor mask = at::empty_like(x, x.options().dtype(kBool)).bernoulli_(kept);
  return {x.mul(mask).mul_(kept ? 1 / kept : 0), mask};
}

void record_stream(Tensor& tensor, Stream stream) {
  Guard().recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
}

// Views, `set_` and `resize_` read no values, and their CPU kernels serve any device.
void reshaping_kernel(const OperatorHandle& op, Stack* stack) {
  DeviceGuard on_device((*stack)[stack->size() - op.schema().arguments().size()].toTensor().device());
  run_on_cpu(op, stack);
}

bool only_reshapes(const FunctionSchema& schema) {
  const AliasInfo* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  const auto& name = schema.name();
  return (alias && !alias->isWrite()) || name == "aten::set_" || name == "aten::resize_" || name == "aten::is_set_to";
}

// It is called once torch has registered its own kernels.
extern "C" void install() {
  SetAllocator(kCUDA, &device_memory);
  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  aten.impl("copy_", copy_).impl("empty.memory_format", empty).impl("empty_strided", empty_strided);
  aten.impl("_efficientzerotensor", zeros_without_memory);
  aten.impl("native_dropout", native_dropout).impl("record_stream", record_stream);
  for (const OperatorName& name : Dispatcher::singleton().getAllOpNames()) {
    auto op = Dispatcher::singleton().findSchema(name);
    if (!op || !name.name.starts_with("aten::") || !op->hasKernelForDispatchKey(DispatchKey::CPU)) continue;
    if (op->hasKernelForDispatchKey(DispatchKey::CUDA)) continue;
    aten.impl(toString(name).c_str(), only_reshapes(op->schema())
                                          ? torch::CppFunction::makeFromBoxedFunction<reshaping_kernel>()
                                          : torch::CppFunction::makeFromBoxedFunction<kernel>());
  }
}

// For NCCL, whose kernels are Python's.
extern "C" void note_access(char* start, size_t size, bool writes) {
  Checking checking;
  checker::access({checker::enqueue(current_key(current), "NCCL"), start, start + size, writes});
}

}  // namespace gpu

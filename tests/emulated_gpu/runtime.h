// What torch asks of a device besides kernels: streams, events, memory and generators.
#pragma once

#include <Python.h>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <bit>

#include "checker.h"

namespace gpu {
using namespace c10;

constexpr int kMostDevices = 16, kPooledStreams = 32;

// Python shares these.
extern "C" {
int64_t device_count, forbids_syncs, allocated_bytes, peak_bytes, pinned_bytes, contexts;
void (*report)(const char* fault);
}

inline thread_local DeviceIndex current = 0;
inline thread_local StreamId current_streams[kMostDevices] = {};

inline DeviceIndex index_of(Device device) { return device.has_index() ? device.index() : current; }
inline int64_t key_of(Stream stream) { return stream.id() * kMostDevices + stream.device_index(); }
inline int64_t current_key(DeviceIndex index) { return current_streams[index] * kMostDevices + index; }

// Holds the checker's lock. Faults are reported after it, since Python's lock must never be taken inside.
struct Checking {
  Checking() { checker::mutex.lock(); }
  ~Checking() {
    checker::mutex.unlock();
    if (checker::faults.empty() || !report) return;
    auto state = PyGILState_Ensure();
    PyObject *type, *value, *traceback;  // Tensors are also freed while an exception is on its way.
    PyErr_Fetch(&type, &value, &traceback);
    for (const auto& fault : std::exchange(checker::faults, {})) report(fault.c_str());
    PyErr_Restore(type, value, traceback);
    PyGILState_Release(state);
  }
};

inline void host_waits(const checker::Clock& clock) {
  TORCH_CHECK(!forbids_syncs, "called a synchronizing CUDA operation");
  checker::host_waits(clock);
}

struct Guard final : impl::DeviceGuardImplInterface {
  static Stream stream(Device device, StreamId id) { return Stream(Stream::UNSAFE, {kCUDA, index_of(device)}, id); }
  static checker::Clock& clock(void* event) { return *static_cast<checker::Clock*>(event); }
  static bool has_passed(const checker::Clock& clock) {
    return std::ranges::all_of(clock, [](auto& at) { return checker::host[at.first] >= at.second; });
  }

  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return {kCUDA, current}; }
  void uncheckedSetDevice(Device device) const noexcept override { current = index_of(device); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return stream(device, current_streams[index_of(device)]); }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream getNewStream(Device device, int priority) const override {
    static std::atomic<int> made[2];  // As in torch, each priority has a pool that is handed out in turn.
    return stream(device, 1 + (priority < 0) * kPooledStreams + made[priority < 0]++ % kPooledStreams);
  }
  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[next.device_index()], next.id()));
  }

  void record(void** event, const Stream& stream, DeviceIndex, EventFlag) const override {
    Checking checking;
    if (!*event) *event = new checker::Clock;
    clock(*event) = checker::clocks[key_of(stream)];
  }
  void block(void* event, const Stream& stream) const override {
    Checking checking;
    if (event) checker::join(checker::clocks[key_of(stream)], clock(event));
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete (checker::Clock*)event; }
  bool queryEvent(void* event) const override { return Checking(), !event || has_passed(clock(event)); }
  bool queryStream(const Stream& stream) const override {
    return Checking(), has_passed(checker::clocks[key_of(stream)]);
  }
  void synchronizeEvent(void* event) const override {
    if (Checking checking; event) host_waits(clock(event));
  }
  void synchronizeStream(const Stream& stream) const override {
    Checking(), host_waits(checker::clocks[key_of(stream)]);
  }
  void synchronizeDevice(DeviceIndex index) const override {
    Checking checking;
    checker::Clock all;
    for (auto& [key, clock] : checker::clocks)
      if (key % kMostDevices == index) checker::join(all, clock);
    host_waits(all);
  }
  void recordDataPtrOnStream(const DataPtr& memory, const Stream& stream) const override {
    Checking checking;
    if (auto* block = checker::block_at(memory.get())) block->recorded.insert(key_of(stream));
  }
};

// The host's memory, under another name.
struct Memory final : Allocator {
  struct Owner {
    DataPtr memory;
    int64_t *counter, counted;
  };
  bool is_pinned;
  explicit Memory(bool is_pinned) : is_pinned(is_pinned) {}

  static void release(void* context) {
    std::unique_ptr<Owner> owner((Owner*)context);
    Checking checking;
    checker::release((char*)owner->memory.get());
    *owner->counter -= owner->counted;
  }
  DataPtr adopt(DataPtr memory, size_t size) {
    Device device = is_pinned ? Device(kCPU) : Device(kCUDA, current);
    if (!size) return {nullptr, device};
    Checking checking;
    void* start = memory.get();
    checker::allocate((char*)start, size, is_pinned, current_key(current));
    auto* owner = is_pinned ? new Owner{std::move(memory), &pinned_bytes, (int64_t)std::bit_ceil(size)}
                            : new Owner{std::move(memory), &allocated_bytes, (int64_t)size};
    *owner->counter += owner->counted;
    peak_bytes = std::max(peak_bytes, allocated_bytes);
    contexts |= 1 << current;
    return {start, owner, release, device};
  }
  DataPtr allocate(size_t size) override {
    DataPtr memory = GetDefaultCPUAllocator()->allocate(size);
    if (size) memset(memory.get(), 0xFF, size);  // NaN, for whoever reads it unwritten.
    return adopt(std::move(memory), size);
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};
inline Memory device_memory(false), pinned_memory(true);

// Like CUDA's, its state is a seed and an offset, and its numbers are not the CPU's.
struct Philox final : GeneratorImpl {
  uint64_t state[2] = {default_rng_seed_val, 0};
  explicit Philox(DeviceIndex index) : GeneratorImpl({kCUDA, index}, DispatchKeySet(DispatchKey::CUDA)) {}

  at::Generator for_kernel() {
    state[1] += 4;
    return at::detail::createCPUGenerator((state[0] + state[1] * 0x2545F4914F6CDD1D) * 0x9E3779B97F4A7C15 >> 32);
  }
  void set_current_seed(uint64_t seed) override { state[0] = seed, state[1] = 0; }
  uint64_t current_seed() const override { return state[0]; }
  uint64_t seed() override { return set_current_seed(detail::getNonDeterministicRandom()), state[0]; }
  void set_offset(uint64_t offset) override { state[1] = offset; }
  uint64_t get_offset() const override { return state[1]; }
  void set_state(const TensorImpl& bytes) override {
    TORCH_CHECK(bytes.is_cpu() && bytes.numel() == sizeof state, "RNG state is wrong size");
    memcpy(state, bytes.data(), sizeof state);
  }
  intrusive_ptr<TensorImpl> get_state() const override {
    at::TensorBase bytes = at::detail::empty_cpu({sizeof state}, kByte);
    memcpy(bytes.data_ptr(), state, sizeof state);
    return bytes.getIntrusivePtr();
  }
  GeneratorImpl* clone_impl() const override {
    auto* clone = new Philox(device_.index());
    memcpy(clone->state, state, sizeof state);
    return clone;
  }
};
// The first that is made for each device. They are never freed, as Python has gone by then.
inline auto* const default_generators = new at::Generator[kMostDevices];

}  // namespace gpu

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex index) const override { return gpu::contexts >> index & 1; }
  DeviceIndex deviceCount() const override { return gpu::device_count; }
  int getNumGPUs() const override { return gpu::device_count; }
  DeviceIndex getCurrentDevice() const override { return gpu::current; }
  DeviceIndex current_device() const override { return gpu::current; }
  Allocator* getPinnedMemoryAllocator() const override { return &gpu::pinned_memory; }
  Allocator* getCUDADeviceAllocator() const override { return &gpu::device_memory; }
  bool isPinnedPtr(const void* address) const override {
    gpu::Checking checking;
    auto* block = checker::block_at(address);
    return block && block->is_pinned;
  }
  const Generator& getDefaultGenerator(DeviceIndex index) const override {
    return gpu::default_generators[index < 0 ? gpu::current : index];
  }
  Generator getNewGenerator(DeviceIndex index) const override {
    index = index < 0 ? gpu::current : index;
    Generator generator = make_generator<gpu::Philox>(index);
    if (!gpu::default_generators[index].defined()) gpu::default_generators[index] = generator;
    return generator;
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks)
}  // namespace at

C10_REGISTER_GUARD_IMPL(CUDA, gpu::Guard);

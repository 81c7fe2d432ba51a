// Replaces torch's CPU allocator with one that can fail, so that memory runs out inside real kernels.
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/Exception.h>

extern "C" {
long allocations = 0, fail_at = -1;
}

struct Failing : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    // Python's scalars and a generator's state (5,056 bytes) would be on the host under CUDA too.
    if (size >= 16 && size != 5056 && allocations++ == fail_at) {
      TORCH_CHECK_WITH(OutOfMemoryError, false, "CPU out of memory. Tried to allocate ", size, " bytes.");
    }
    void* data = c10::alloc_cpu(size);
    return {data, data, &c10::free_cpu, c10::Device(c10::kCPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &c10::free_cpu; }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

extern "C" void install() {
  static Failing failing;
  c10::SetCPUAllocator(&failing, 200);
}

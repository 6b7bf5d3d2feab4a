// Indexing and autograd ask PyTorch's C++ for the current CUDA device and stream, even for fake tensors.
// These classes answer without a driver.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace at {

struct OneIdleGpu : c10::impl::NoOpDeviceGuardImpl<kCUDA> {
  Device getDevice() const override { return {kCUDA, 0}; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, getDevice()); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};

struct HooksWithoutDriver : CUDAHooksInterface {
  explicit HooksWithoutDriver(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return false; }
};

// PyTorch keeps the hooks that it finds first, so this library is loaded before torch is imported.
C10_REGISTER_CLASS_WITH_PRIORITY(CUDAHooksRegistry, CUDAHooks, c10::REGISTRY_PREFERRED, HooksWithoutDriver);

// It keeps the guard that it is given last, and a CUDA build has its own, so this is called after the import.
extern "C" void replace_device_guard() {
  static c10::impl::DeviceGuardImplRegistrar registrar(kCUDA, new OneIdleGpu());
}

}  // namespace at

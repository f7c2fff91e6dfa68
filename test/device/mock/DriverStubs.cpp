// Driver functions that the real cuDNN insists on finding. To compile a plan it loads the kernel,
// which here takes no work. Planning can do without the rest.

namespace {

constexpr int notSupported = 801;

int giveHandle(void **handle) {
  static char anything;
  *handle = &anything;
  return 0;
}

} // namespace

extern "C" {
int cuDriverGetVersion(int *version) {
  *version = 13000;
  return 0;
}
int cuLibraryLoadData(void **library) { return giveHandle(library); }
int cuLibraryGetKernel(void **kernel) { return giveHandle(kernel); }
int cuLibraryUnload() { return 0; }
int cuKernelSetAttribute() { return 0; }
int cuKernelGetAttribute(int *value) { return *value = 0; }
}

#define LFC_UNSUPPORTED(name)                                                                      \
  extern "C" int name() { return notSupported; }

LFC_UNSUPPORTED(cuCtxGetCurrent)
LFC_UNSUPPORTED(cuCtxGetLimit)
LFC_UNSUPPORTED(cuCtxPopCurrent)
LFC_UNSUPPORTED(cuCtxPushCurrent)
LFC_UNSUPPORTED(cuGetErrorName)
LFC_UNSUPPORTED(cuLaunchCooperativeKernel)
LFC_UNSUPPORTED(cuLaunchKernelEx)
LFC_UNSUPPORTED(cuLibraryLoadFromFile)
LFC_UNSUPPORTED(cuLinkAddData)
LFC_UNSUPPORTED(cuLinkComplete)
LFC_UNSUPPORTED(cuLinkCreate)
LFC_UNSUPPORTED(cuLinkDestroy)
LFC_UNSUPPORTED(cuOccupancyMaxPotentialClusterSize)
LFC_UNSUPPORTED(cuStreamGetCtx)

// Driver functions that the real cuDNN insists on finding, and that planning can do without.

constexpr int notSupported = 801;

#define LFC_UNSUPPORTED(name)                                                                      \
  extern "C" int name() { return notSupported; }

LFC_UNSUPPORTED(cuCtxGetCurrent)
LFC_UNSUPPORTED(cuCtxGetLimit)
LFC_UNSUPPORTED(cuCtxPopCurrent)
LFC_UNSUPPORTED(cuCtxPushCurrent)
LFC_UNSUPPORTED(cuDriverGetVersion)
LFC_UNSUPPORTED(cuGetErrorName)
LFC_UNSUPPORTED(cuKernelGetAttribute)
LFC_UNSUPPORTED(cuKernelSetAttribute)
LFC_UNSUPPORTED(cuLaunchCooperativeKernel)
LFC_UNSUPPORTED(cuLaunchKernelEx)
LFC_UNSUPPORTED(cuLibraryGetKernel)
LFC_UNSUPPORTED(cuLibraryLoadData)
LFC_UNSUPPORTED(cuLibraryLoadFromFile)
LFC_UNSUPPORTED(cuLibraryUnload)
LFC_UNSUPPORTED(cuLinkAddData)
LFC_UNSUPPORTED(cuLinkComplete)
LFC_UNSUPPORTED(cuLinkCreate)
LFC_UNSUPPORTED(cuLinkDestroy)
LFC_UNSUPPORTED(cuOccupancyMaxPotentialClusterSize)
LFC_UNSUPPORTED(cuStreamGetCtx)

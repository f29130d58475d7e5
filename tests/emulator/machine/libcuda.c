/* A mock of the CUDA driver functions that Triton calls. Launches are forwarded to Python. */
#include <stddef.h>

#include "cuda.h"

/* Set by ../driver.py: the launch callback, the last error message, the handle and attributes of
 * the kernel that Triton loads next, and the device's shared memory limit. */
int (*on_launch)(CUfunction function, const unsigned *dimensions, CUstream stream,
                 void **parameters);
char last_error[1000];
size_t next_function;
int next_register_count, next_stack_bytes, max_shared_bytes;

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters,
                          void **extra) {
    unsigned dimensions[] = {config->gridDimX, config->gridDimY, config->gridDimZ,
                             config->blockDimX, config->sharedMemBytes};
    int succeeded = on_launch(function, dimensions, config->hStream, parameters);
    return succeeded ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = last_error;
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    *module = (CUmodule)next_function;
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = (CUfunction)module;
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    switch (attribute) {
    case CU_FUNC_ATTRIBUTE_NUM_REGS: *value = next_register_count; break;
    case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES: *value = next_stack_bytes; break;
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = 1024; break;
    default: *value = 0;
    }
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: *value = 32; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
        *value = max_shared_bytes;
        break;
    default: *value = 0;
    }
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
    *(CUdeviceptr *)value = pointer;
    return CUDA_SUCCESS;
}

#define RETURN_VALUE(output, value) { *output = value; return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) RETURN_VALUE(context, (CUcontext)1)
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
    RETURN_VALUE(context, (CUcontext)1)
CUresult cuCtxGetDevice(CUdevice *device) RETURN_VALUE(device, 0)
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) RETURN_VALUE(value, 0)
CUresult cuDeviceGet(CUdevice *device, int index) RETURN_VALUE(device, index)
CUresult cuDeviceGetCount(int *count) RETURN_VALUE(count, 1)
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status)
    RETURN_VALUE(status, CU_STREAM_CAPTURE_STATUS_NONE)
CUresult cuDriverGetVersion(int *version) RETURN_VALUE(version, CUDA_VERSION)

#define NO_OP { return CUDA_SUCCESS; }
CUresult cuInit(unsigned flags) NO_OP
CUresult cuCtxSetCurrent(CUcontext context) NO_OP
CUresult cuCtxSetLimit(CUlimit limit, size_t value) NO_OP
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute name, int value) NO_OP
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) NO_OP
CUresult cuModuleUnload(CUmodule module) NO_OP

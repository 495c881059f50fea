// A mock CUDA runtime, preloaded over the real one. Device memory is host memory: copies work, kernels do nothing.
// Like the real one it keeps a current device for each thread, and cannot be used in a fork once it has started.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <unistd.h>

#include <driver_types.h>

#include "machine.h"

static __thread int current_device;
static pid_t started_in;
static int contexts;  // one bit for each device that this process has selected or allocated on

// For mock_gpu.py and driver.c.
int mock_contexts(void) { return contexts; }

static void open_context(void) { __atomic_fetch_or(&contexts, 1 << current_device, __ATOMIC_RELAXED); }

static int visible_gpus(void) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    if (!list) return installed_gpus();
    int count = *list && *list != '-';
    for (; count && *list; list++) count += *list == ',';
    return count < installed_gpus() ? count : installed_gpus();
}

static cudaError_t start(void) {
    if (driver_is_old()) return cudaErrorInsufficientDriver;
    if (!started_in) started_in = getpid();
    return started_in == getpid() ? cudaSuccess : cudaErrorInitializationError;
}

#define START()                      \
    do {                             \
        cudaError_t error = start(); \
        if (error) return error;     \
    } while (0)

// Devices

int cudaDriverGetVersion(int *version) {
    *version = driver_version();
    return cudaSuccess;
}

int cudaGetDeviceCount(int *count) {
    *count = 0;
    START();
    *count = visible_gpus();
    return *count ? cudaSuccess : cudaErrorNoDevice;
}

int cudaGetDevice(int *device) {
    START();
    *device = current_device;
    return cudaSuccess;
}

int cudaSetDevice(int device) {
    START();
    if (device < 0 || device >= visible_gpus()) return cudaErrorInvalidDevice;
    current_device = device;
    open_context();
    return cudaSuccess;
}

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    START();
    *properties = (struct cudaDeviceProp){
        .name = "Mock A100",
        .major = COMPUTE_MAJOR,
        .minor = COMPUTE_MINOR,
        .pciBusID = device,
        .totalGlobalMem = MEMORY_BYTES,
        .l2CacheSize = 40 << 20,
        .multiProcessorCount = MULTIPROCESSORS,
        .warpSize = WARP_SIZE,
        .maxThreadsPerBlock = THREADS_PER_BLOCK,
        .maxThreadsPerMultiProcessor = 2048,
        .maxBlocksPerMultiProcessor = 32,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {2147483647, 65535, 65535},
        .sharedMemPerBlock = 49152,
        .sharedMemPerBlockOptin = SHARED_MEMORY_OPT_IN,
        .sharedMemPerMultiprocessor = 167936,
        .regsPerBlock = 65536,
        .regsPerMultiprocessor = 65536,
    };
    return cudaSuccess;
}

int cudaDeviceGetAttribute(int *value, int attribute, int device) {
    *value = device_attribute(attribute, THREADS_PER_BLOCK);
    return cudaSuccess;
}

int cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    *can = 0;
    return cudaSuccess;
}

// Memory

int cudaMallocHost(void **pointer, size_t size) {
    return posix_memalign(pointer, 512, size ? size : 1) ? cudaErrorMemoryAllocation : cudaSuccess;
}

int cudaHostAlloc(void **pointer, size_t size, unsigned flags) { return cudaMallocHost(pointer, size); }

int cudaMalloc(void **pointer, size_t size) {
    START();
    open_context();
    return cudaMallocHost(pointer, size);
}

int cudaFree(void *pointer) {
    free(pointer);
    return cudaSuccess;
}

int cudaFreeHost(void *pointer) { return cudaFree(pointer); }

int cudaMemcpy(void *to, const void *from, size_t size, int kind) {
    memmove(to, from, size);
    return cudaSuccess;
}

int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind, void *stream) {
    return cudaMemcpy(to, from, size, kind);
}

int cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t size, void *stream) {
    return cudaMemcpy(to, from, size, cudaMemcpyDefault);
}

int cudaMemset(void *pointer, int value, size_t size) {
    memset(pointer, value, size);
    return cudaSuccess;
}

int cudaMemsetAsync(void *pointer, int value, size_t size, void *stream) { return cudaMemset(pointer, value, size); }

int cudaMemGetInfo(size_t *available, size_t *total) {
    *available = *total = MEMORY_BYTES;
    return cudaSuccess;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, void *pointer) {
    *attributes = (struct cudaPointerAttributes){
        .type = cudaMemoryTypeDevice,
        .device = current_device,
        .devicePointer = pointer,
    };
    return cudaSuccess;
}

// Streams, events and library handles. All work is finished when the call that queues it returns.

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -3;
    return cudaSuccess;
}

int cudaEventElapsedTime(float *milliseconds) {
    *milliseconds = 1;
    return cudaSuccess;
}

// Answers 0 through its second argument: not capturing, or the default mode.
#define ANSWERS_ZERO(name)                \
    int name(void *handle, int *answer) { \
        *answer = 0;                      \
        return 0;                         \
    }

ANSWERS_ZERO(cudaStreamIsCapturing)
ANSWERS_ZERO(cudaStreamGetCaptureInfo)
ANSWERS_ZERO(cublasGetMathMode)

// Hands out a distinct handle through its first argument.
#define CREATES(name)         \
    int name(void **handle) { \
        *handle = malloc(8);  \
        return 0;             \
    }

CREATES(cudaStreamCreate)
CREATES(cudaStreamCreateWithFlags)
CREATES(cudaStreamCreateWithPriority)
CREATES(cudaEventCreate)
CREATES(cudaEventCreateWithFlags)
CREATES(cublasCreate_v2)
CREATES(cublasLtCreate)
CREATES(cudnnCreate)

#define DOES_NOTHING(name) \
    int name(void) { return 0; }

DOES_NOTHING(cudaGetLastError)
DOES_NOTHING(cudaPeekAtLastError)
DOES_NOTHING(cudaDeviceSynchronize)
DOES_NOTHING(cudaStreamSynchronize)
DOES_NOTHING(cudaStreamQuery)
DOES_NOTHING(cudaStreamWaitEvent)
DOES_NOTHING(cudaStreamDestroy)
DOES_NOTHING(cudaThreadExchangeStreamCaptureMode)
DOES_NOTHING(cudaEventRecord)
DOES_NOTHING(cudaEventRecordWithFlags)
DOES_NOTHING(cudaEventQuery)
DOES_NOTHING(cudaEventSynchronize)
DOES_NOTHING(cudaEventDestroy)
DOES_NOTHING(cublasSetStream_v2)
DOES_NOTHING(cublasSetMathMode)
DOES_NOTHING(cublasDestroy_v2)
DOES_NOTHING(cublasLtDestroy)
DOES_NOTHING(cudnnSetStream)
DOES_NOTHING(cudnnDestroy)

// Kernels

DOES_NOTHING(cudaLaunchKernel)
DOES_NOTHING(cudaLaunchKernelExC)
DOES_NOTHING(cudaFuncSetAttribute)
DOES_NOTHING(cudaMemcpy2DAsync)
DOES_NOTHING(__cudaLaunchKernel)
DOES_NOTHING(__cudaGetKernel)
DOES_NOTHING(__cudaPushCallConfiguration)
DOES_NOTHING(__cudaPopCallConfiguration)
DOES_NOTHING(cublasSgemm_v2)
DOES_NOTHING(cublasSgemmStridedBatched)
DOES_NOTHING(cublasGemmEx)
DOES_NOTHING(cublasGemmStridedBatchedEx)
DOES_NOTHING(cublasSgeam)
DOES_NOTHING(cublasScopy_v2)

// Functions that are looked up by name, which preloading does not reach

static int succeed(void) { return 0; }

// torch gets the driver's functions here.
int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, unsigned long long flags,
                                     int *status) {
    void *found = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    *function = found ? found : (void *)succeed;
    if (status) *status = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

// A recurrent layer's state and weights take no room in the mock cuDNN.
static int no_states(void *handle, size_t *size) { return *size = 0; }

static int no_weights(void *handle, void *layer, size_t *size) { return *size = 0; }

static int no_elements(void *tensor, int most, int *type, int *rank, int *sizes, int *strides) {
    *type = 0;
    *rank = 3;
    sizes[0] = strides[0] = 0;
    sizes[1] = sizes[2] = strides[1] = strides[2] = 1;
    return 0;
}

// onnxruntime opens cuDNN itself.
void *dlsym(void *library, const char *name) {
    static void *(*real_dlsym)(void *, const char *);
    if (!real_dlsym) real_dlsym = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
    if (!real_dlsym) real_dlsym = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
    if (!strncmp(name, "cudnnCreate", 11)) return cudnnCreate;
    if (!strncmp(name, "cudnnSet", 8) || !strncmp(name, "cudnnDestroy", 12)) return succeed;
    if (!strcmp(name, "cudnnDropoutGetStatesSize")) return no_states;
    if (!strcmp(name, "cudnnGetRNNWeightSpaceSize")) return no_weights;
    if (!strcmp(name, "cudnnGetTensorNdDescriptor")) return no_elements;
    if (strstr(name, "cudnn") == name && (strstr(name, "Dropout") || strstr(name, "RNN"))) return succeed;
    return real_dlsym(library, name);
}

// Makes a program's CUDA streams run on only SMALL_CARD_SMS multiprocessors, through a green
// context. That is private to the process, and changes no setting of the card.
//
// small_card.py builds it, for LD_PRELOAD. It reaches programs that link the CUDA runtime
// dynamically, as llama.cpp does. Hopper grants multiples of 8.
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(call) \
    if (call) fprintf(stderr, "small_card: %s failed\n", #call), abort()

static int multiprocessors(void) { return atoi(getenv("SMALL_CARD_SMS")); }

static CUgreenCtx small_card(void) {
    static CUgreenCtx green;
    if (green) return green;
    CUdevice device;
    CUdevResource whole, part;
    CUdevResourceDesc description;
    unsigned groups = 1;
    CHECK(cuDeviceGet(&device, 0));
    CHECK(cuDeviceGetDevResource(device, &whole, CU_DEV_RESOURCE_TYPE_SM));
    CHECK(cuDevSmResourceSplitByCount(&part, &groups, &whole, NULL, 0, multiprocessors()));
    CHECK(cuDevResourceGenerateDesc(&description, &part, 1));
    CHECK(cuGreenCtxCreate(&green, description, device, CU_GREEN_CTX_DEFAULT_STREAM));
    fprintf(stderr, "small_card: %u multiprocessors\n", part.sm.smCount);
    return green;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
    CHECK(cuGreenCtxStreamCreate(stream, small_card(), CU_STREAM_NON_BLOCKING, 0));
    return cudaSuccess;
}

// Kernels size their grids by this count.
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* properties, int device) {
    __typeof__(cudaGetDeviceProperties)* real =
        dlsym(dlopen("libcudart.so.13", RTLD_NOW), "cudaGetDeviceProperties");
    cudaError_t result = real(properties, device);
    properties->multiProcessorCount = multiprocessors();
    return result;
}

// cuBLAS would size some kernels for the whole card, and those then fail to launch.
int cublasCreate_v2(void** handle) {
    void* cublas = dlopen("libcublas.so.13", RTLD_NOW);
    int (*create)(void**) = dlsym(cublas, "cublasCreate_v2");
    int (*set_count)(void*, int) = dlsym(cublas, "cublasSetSmCountTarget");
    int status = create(handle);
    return status ? status : set_count(*handle, multiprocessors());
}

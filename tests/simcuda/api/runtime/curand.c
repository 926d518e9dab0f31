/* Enough of cuRAND for cupy.random. The arguments that are not needed are left out. */
#include "runtime.h"

enum { CURAND_STATUS_SUCCESS = 0, CURAND_STATUS_LAUNCH_FAILURE = 201 };

/* A generator belongs to the context that it was made in, and its handle is that context's. */
typedef CUcontext Generator;

int curandCreateGenerator(Generator *generator) {
    TRY(need_context());
    *generator = sim_current();
    return CURAND_STATUS_SUCCESS;
}

int curandGenerate(Generator generator) {
    TRY(need_context());
    if (generator != sim_current())
        return CURAND_STATUS_LAUNCH_FAILURE;
    return sim_launch(cudaStreamLegacy);
}

int curandGenerateLongLong(Generator generator) {
    return curandGenerate(generator);
}

int curandGenerateUniform(Generator generator) {
    return curandGenerate(generator);
}

int curandGenerateUniformDouble(Generator generator) {
    return curandGenerate(generator);
}

int curandGenerateNormal(Generator generator) {
    return curandGenerate(generator);
}

int curandGenerateNormalDouble(Generator generator) {
    return curandGenerate(generator);
}

int curandDestroyGenerator(void) {
    return CURAND_STATUS_SUCCESS;
}

int curandSetStream(void) {
    return CURAND_STATUS_SUCCESS;
}

int curandSetPseudoRandomGeneratorSeed(void) {
    return CURAND_STATUS_SUCCESS;
}

int curandSetGeneratorOffset(void) {
    return CURAND_STATUS_SUCCESS;
}

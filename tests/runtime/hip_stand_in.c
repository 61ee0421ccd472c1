/* A stand-in for libamdhip64 with two devices. It refuses what HIP refuses, and hands each launch
 * to the test. Prototypes and numbers are those of hip_runtime_api.h. */
#define _GNU_SOURCE
#include <elf.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    SUCCESS = 0, INVALID_VALUE = 1, INVALID_CONFIGURATION = 9, INVALID_DEVICE = 101,
    INVALID_IMAGE = 200, NOT_FOUND = 500, OUT_OF_RESOURCES = 701, CAPTURE_UNSUPPORTED = 900
};
enum { DEVICES = 2, CAPTURE_GLOBAL = 0, CAPTURE_RELAXED = 2 };

typedef struct { const char *image; size_t size; int device; } Module;
typedef int (*Hook)(const char *image, size_t image_size, int device, const unsigned *dimensions,
                    void *stream, const char *arguments, size_t size);

Hook on_launch;
int capturing, modules_loaded;
static __thread int device, last_error, capture_mode = CAPTURE_GLOBAL;

static int result(int status) { return status ? last_error = status : status; }

int hipGetLastError(void) {
    int status = last_error;
    last_error = SUCCESS;
    return status;
}

const char *hipGetErrorString(int status) {
    switch (status) {
    case INVALID_IMAGE: return "device kernel image is invalid";
    case NOT_FOUND: return "named symbol not found";
    case OUT_OF_RESOURCES: return "too many resources requested for launch";
    default: return "unknown error";
    }
}

int hipGetDevice(int *id) {
    *id = device;
    return SUCCESS;
}

int hipSetDevice(int id) {
    if (id < 0 || id >= DEVICES) return result(INVALID_DEVICE);
    device = id;
    return SUCCESS;
}

int hipThreadExchangeStreamCaptureMode(int *mode) {
    int given = *mode;
    if (given < CAPTURE_GLOBAL || given > CAPTURE_RELAXED) return result(INVALID_VALUE);
    *mode = capture_mode;
    capture_mode = given;
    return SUCCESS;
}

/* The image is not copied, so the caller must keep it alive. */
int hipModuleLoadData(Module **module, const void *image) {
    const Elf64_Ehdr *head = image;
    if (capturing && capture_mode != CAPTURE_RELAXED) return result(CAPTURE_UNSUPPORTED);
    if (memcmp(image, ELFMAG, SELFMAG) || head->e_machine != EM_AMDGPU || head->e_type != ET_DYN)
        return result(INVALID_IMAGE);
    *module = malloc(sizeof(Module));
    **module = (Module){image, head->e_shoff + head->e_shnum * head->e_shentsize, device};
    modules_loaded++;
    return SUCCESS;
}

int hipModuleGetFunction(Module **function, Module *module, const char *name) {
    char descriptor[256];
    int length = snprintf(descriptor, sizeof descriptor, "%c%s.kd", 0, name);
    if (!memmem(module->image, module->size, descriptor, length + 1)) return result(NOT_FOUND);
    *function = module;
    return SUCCESS;
}

int hipModuleLaunchKernel(Module *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                          unsigned by, unsigned bz, unsigned shared, void *stream, void **params,
                          void **extra) {
    unsigned dimensions[] = {gx, gy, gz, bx, by, bz, shared};
    if (function->device != device) return result(INVALID_DEVICE);
    if (params || !extra || extra[0] != (void *)1 || extra[2] != (void *)2 || extra[4] != (void *)3)
        return result(INVALID_VALUE);
    if (!gx || !gy || !gz || gx > INT32_MAX || gy > 65536 || gz > 65536) return result(INVALID_VALUE);
    if ((uint64_t)gx * bx > UINT32_MAX) return result(INVALID_CONFIGURATION);
    return result(on_launch(function->image, function->size, device, dimensions, stream, extra[1],
                            *(size_t *)extra[3]));
}

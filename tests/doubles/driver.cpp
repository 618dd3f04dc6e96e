// Built as libcuda.so.1: a driver that describes imaginary GPUs, and hands any work to the double.
// DOUBLE_BUSES gives their PCI buses in CUDA's order, as two hex digits each.
// DOUBLE_REFUSES may list "peer", "sharing" (exclusive compute mode), "whole" (they are MIG) and
// "turing" (they are older). DOUBLE_CUDA gives the driver's version, and DOUBLE_FREE each GPU's
// free memory. With none free, no context can be made.
#include <cstdio>
#include <cstdlib>
#include <cstring>

static const char* buses() { return getenv("DOUBLE_BUSES") ? getenv("DOUBLE_BUSES") : "1A,1B"; }
static bool refuses(const char* what) {
    return getenv("DOUBLE_REFUSES") && strstr(getenv("DOUBLE_REFUSES"), what);
}
static int bus(int device) { return strtol(buses() + 3 * device, nullptr, 16); }

template <class T, class V>
static int answer(T* place, V value) {
    *place = value;
    return 0;
}

static long free_bytes() { return getenv("DOUBLE_FREE") ? atol(getenv("DOUBLE_FREE")) : 15'000'000'000; }

static int (*serve)(const char* name, long, long, long);
static thread_local long context;  // a thread has none until it is given one

extern "C" {
void double_serve(decltype(serve) function) { serve = function; }
int cuCtxGetCurrent(long* current) { return answer(current, 7); }
int cuCtxSetCurrent(long current) { return answer(&context, current); }
int cuLaunchKernel(void*, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                   unsigned, void* stream, void** arguments, void**) {
    return context == 7 && stream ? serve("launch", blocks, threads, long(arguments)) : 201;
}
int cuMemcpyAsync(long to, long from, long size, void*) { return serve("copy", to, from, size); }
int cuEventRecord(long event, void*) { return serve("record", event, 0, 0); }
int cuEventSynchronize(long event) { return serve("synchronize", event, 0, 0); }
int cuStreamSynchronize(void*) { return serve("drain", 0, 0, 0); }

int double_retained;  // the contexts that have not been released
int cuDevicePrimaryCtxRetain(long* made, int) { return free_bytes() ? ++double_retained, answer(made, 8) : 2; }
int cuDevicePrimaryCtxRelease_v2(int) { return --double_retained < 0; }
int cuCtxPushCurrent_v2(long pushed) { return answer(&context, context << 8 | pushed); }
int cuCtxPopCurrent_v2(long*) { return answer(&context, context >> 8); }
int cuMemGetInfo_v2(size_t* free, size_t*) { return (context & 255) == 8 ? answer(free, free_bytes()) : 201; }

int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { return answer(version, getenv("DOUBLE_CUDA") ? atoi(getenv("DOUBLE_CUDA")) : 12040); }
int cuDeviceGetCount(int* count) { return answer(count, (strlen(buses()) + 1) / 3); }
int cuDeviceGet(int* device, int index) { return answer(device, index); }
int cuDeviceTotalMem_v2(size_t* bytes, int) { return answer(bytes, 16'000'000'000); }
int cuDeviceCanAccessPeer(int* can, int a, int b) { return answer(can, a != b && !refuses("peer")); }
int cuDeviceGetAttribute(int* value, int attribute, int) {
    if (attribute == 75 || attribute == 76) return answer(value, attribute == 76 ? 0 : refuses("turing") ? 7 : 9);
    return attribute == 20 ? answer(value, refuses("sharing") ? 3 : 0) : 1;
}
int cuDeviceGetName(char* name, int size, int) {
    return snprintf(name, size, "Imaginary%s", refuses("whole") ? " MIG 1g.16gb" : "") < 0;
}
int cuDeviceGetPCIBusId(char* id, int size, int device) {
    return snprintf(id, size, "0000:%02X:00.0", bus(device)) < 0;
}
int cuDeviceGetUuid_v2(char* uuid, int device) {
    memset(uuid, bus(device), 16);
    return 0;
}
}

// A stand-in for libcuda, for tests only. It runs the real kernel source as host C++.
//
// Work queued on a stream is done only when something waits for it, so a missing wait shows as
// wrong bytes. Every access by the kernel or a copy is checked for bounds and alignment, and a
// violation aborts the process. It shows nothing of the PTX, of races between blocks, or of speed.
//
//   STAND_IN_DEVICES=N     how many GPUs there are (1)
//   STAND_IN_LOG=FILE      append a line for each counted call: its name
//   STAND_IN_FAIL=NAME:N:CODE   the Nth call of NAME does nothing and returns CODE; any error but
//                          2 (out of memory) poisons the driver, so every later call returns it too
//   STAND_IN_IDLE_AFTER=N  every launch after the Nth does nothing, and succeeds
//   STAND_IN_GATE=FILE     while FILE exists, a wait for a launch blocks

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "device.h"

namespace {

using Status = int;
using Clock = std::chrono::steady_clock;
constexpr Status OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201, NOT_FOUND = 500, NOT_READY = 600;
constexpr size_t MEMORY_BYTES = size_t(32) << 30;

struct Stream {
    std::deque<std::function<void()>> queued;
    u64 pushed = 0, done = 0;

    void push(std::function<void()> work) { queued.push_back(std::move(work)), pushed++; }

    void run_until(u64 count) {
        for (; done < count; done++) queued.front()(), queued.pop_front();
    }
};

struct Event {
    Stream* stream = nullptr;
    u64 position = 0;
    Clock::time_point time;
};

// The live allocations of one kind.
class Heap {
    std::mutex mutex;
    std::map<const u8*, size_t> blocks;

public:
    // Filled with a pattern, so that nothing can rely on fresh memory being zero.
    u8* allocate(size_t bytes) {
        void* block = nullptr;
        if (posix_memalign(&block, 256, bytes) != 0) return nullptr;
        memset(block, 0xa5, bytes);
        std::lock_guard<std::mutex> lock(mutex);
        blocks[static_cast<u8*>(block)] = bytes;
        return static_cast<u8*>(block);
    }

    void release(u8* block) {
        std::lock_guard<std::mutex> lock(mutex);
        if (blocks.erase(block) == 0) violation("a free of memory that is not allocated");
        free(block);
    }

    Block block_at(const u8* address) {
        std::lock_guard<std::mutex> lock(mutex);
        auto after = blocks.upper_bound(address);
        if (after == blocks.begin()) return {};
        const auto& [start, bytes] = *std::prev(after);
        return address < start + bytes ? Block{start, bytes} : Block{};
    }

    // How many bytes of a live block lie at and after an address.
    size_t room(const u8* address) {
        const Block block = block_at(address);
        return block.bytes ? block.start + block.bytes - address : 0;
    }
};

Heap& device = *new Heap;
Heap& pinned = *new Heap;
std::atomic<Status> poison{OK};
thread_local void* current_context = nullptr;

// Counts a call, and gives its status if it is to do nothing.
std::optional<Status> enter(const char* name, bool needs_context) {
    static std::mutex& mutex = *new std::mutex;
    static auto& counts = *new std::map<std::string, int>;
    static const int log = getenv("STAND_IN_LOG") ? open(getenv("STAND_IN_LOG"), O_WRONLY | O_APPEND | O_CREAT, 0600) : -1;
    std::lock_guard<std::mutex> lock(mutex);
    if (log >= 0) dprintf(log, "%s\n", name);
    const std::string call = std::string(name) + ":" + std::to_string(++counts[name]) + ":";
    const char* plan = getenv("STAND_IN_FAIL");
    if (plan && strncmp(plan, call.c_str(), call.size()) == 0) {
        const Status code = atoi(plan + call.size());
        if (code != OUT_OF_MEMORY) poison = code;
        return code;
    }
    const char* idle = getenv("STAND_IN_IDLE_AFTER");
    if (idle && strcmp(name, "cuLaunchKernel") == 0 && counts[name] > atoi(idle)) return OK;
    if (poison != OK) return poison.load();
    if (needs_context && !current_context) return INVALID_CONTEXT;
    return std::nullopt;
}

// Bounds are checked when the copy runs, which also catches memory freed while it was queued.
Status queue_copy(Stream* stream, Heap& to_heap, u8* to, Heap& from_heap, const u8* from, size_t bytes) {
    stream->push([=, &to_heap, &from_heap] {
        if (to_heap.room(to) < bytes || from_heap.room(from) < bytes) violation("a copy outside device or pinned memory");
        memcpy(to, from, bytes);
    });
    return OK;
}

void wait_at_gate() {
    const char* gate = getenv("STAND_IN_GATE");
    for (int turn = 0; gate && turn < 60000 && access(gate, F_OK) == 0; turn++) usleep(1000);
}

}  // namespace

static Block device_block(const void* address) { return device.block_at(static_cast<const u8*>(address)); }

#define CALL() if (auto status = enter(__func__, true)) return *status
#define CALL_WITHOUT_CONTEXT() if (auto status = enter(__func__, false)) return *status

extern "C" {

Status cuInit(unsigned) { CALL_WITHOUT_CONTEXT(); return OK; }
Status cuDeviceGetCount(int* count) { CALL_WITHOUT_CONTEXT(); *count = getenv("STAND_IN_DEVICES") ? atoi(getenv("STAND_IN_DEVICES")) : 1; return OK; }
Status cuDeviceGet(int* handle, int ordinal) { CALL_WITHOUT_CONTEXT(); *handle = ordinal; return OK; }
Status cuDeviceGetName(char* name, int size, int) { CALL_WITHOUT_CONTEXT(); snprintf(name, size, "stand-in driver (not a GPU)"); return OK; }
Status cuDevicePrimaryCtxRetain(size_t* context, int handle) { CALL_WITHOUT_CONTEXT(); *context = handle + 1; return OK; }
Status cuDevicePrimaryCtxRelease_v2(int) { CALL_WITHOUT_CONTEXT(); return OK; }
Status cuCtxSetCurrent(void* context) { CALL_WITHOUT_CONTEXT(); current_context = context; return OK; }
Status cuMemGetInfo_v2(size_t* free, size_t* total) { CALL(); *free = *total = MEMORY_BYTES; return OK; }

Status cuModuleLoadData(const char** module, const char* ptx) { CALL(); *module = ptx; return OK; }

Status cuModuleGetFunction(const char** function, const char* module, const char* name) {
    CALL();
    *function = strstr(module, (std::string(".entry ") + name + "(").c_str());
    return *function ? OK : NOT_FOUND;
}

Status cuMemAlloc_v2(u8** block, size_t bytes) {
    CALL();
    if (bytes == 0) return INVALID_VALUE;
    return bytes <= MEMORY_BYTES && (*block = device.allocate(bytes)) ? OK : OUT_OF_MEMORY;
}

Status cuMemFree_v2(u8* block) { CALL(); device.release(block); return OK; }
Status cuMemHostAlloc(u8** block, size_t bytes, unsigned) { CALL(); return (*block = pinned.allocate(bytes)) ? OK : OUT_OF_MEMORY; }
Status cuMemFreeHost(u8* block) { CALL(); pinned.release(block); return OK; }

Status cuStreamCreate(Stream** stream, unsigned) { CALL(); *stream = new Stream; return OK; }
Status cuStreamDestroy_v2(Stream* stream) { CALL(); delete stream; return OK; }
Status cuEventCreate(Event** event, unsigned) { CALL(); *event = new Event; return OK; }
Status cuEventDestroy_v2(Event* event) { CALL(); delete event; return OK; }

Status cuStreamSynchronize(Stream* stream) { CALL(); stream->run_until(stream->pushed); return OK; }

Status cuEventRecord(Event* event, Stream* stream) {
    CALL();
    stream->push([event] { event->time = Clock::now(); });
    event->stream = stream;
    event->position = stream->pushed;
    return OK;
}

Status cuEventSynchronize(Event* event) {
    CALL();
    if (event->stream) event->stream->run_until(event->position);
    return OK;
}

Status cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
    CALL();
    for (const Event* event : {start, end}) {
        if (!event->stream || event->stream->done < event->position) return NOT_READY;
    }
    *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
    return OK;
}

Status cuMemcpyHtoDAsync_v2(u8* to, const u8* from, size_t bytes, Stream* stream) { CALL(); return queue_copy(stream, device, to, pinned, from, bytes); }
Status cuMemcpyDtoHAsync_v2(u8* to, const u8* from, size_t bytes, Stream* stream) { CALL(); return queue_copy(stream, pinned, to, device, from, bytes); }
Status cuMemcpyDtoDAsync_v2(u8* to, const u8* from, size_t bytes, Stream* stream) { CALL(); return queue_copy(stream, device, to, device, from, bytes); }

Status cuLaunchKernel(void*, u32 blocks, u32 grid_y, u32 grid_z, u32 threads, u32 block_y, u32 block_z, u32, Stream* stream, void** arguments, void**) {
    CALL();
    if (blocks == 0 || threads != THREADS || grid_y * grid_z * block_y * block_z != 1) return INVALID_VALUE;
    u8* base = *static_cast<u8**>(arguments[0]);
    const u64 tasks = *static_cast<u64*>(arguments[1]);
    const u32 task_count = *static_cast<u32*>(arguments[2]);
    stream->push([=] {
        wait_at_gate();
        run_grid({base, tasks, task_count}, blocks);
    });
    return OK;
}

}  // extern "C"

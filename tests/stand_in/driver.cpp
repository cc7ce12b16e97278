// A stand-in for libcuda, for tests only. It runs the real kernel source as host C++.
//
// Work queued on a stream is done only when something waits for it, so a missing wait shows as
// wrong bytes. Every access by the kernel or a copy is checked for bounds and alignment, and a
// violation aborts the process. It shows nothing of the PTX, of races between blocks, or of speed.
//
//   STAND_IN_DEVICES=N     how many GPUs there are (1)
//   STAND_IN_BROKEN=N      the GPU with this number cannot be opened
//   STAND_IN_CROWDED=1     the GPUs say that next to no memory is free
//   STAND_IN_LOG=FILE      append a line for each counted call: its name; and "spin" for a wait that would spin
//   STAND_IN_FAIL=NAME:N:CODE   the Nth call of NAME does nothing and returns CODE; any error but
//                          2 (out of memory) poisons the driver, so every later call returns it too
//   STAND_IN_IDLE_AFTER=N  every launch after the Nth does nothing, and succeeds
//   STAND_IN_GATE=FILE     while FILE exists, a wait for a launch blocks
//
// An IPC handle is the text "DEVICE PATH", where the file at PATH holds the allocation. As on a card, a
// process that has opened it keeps the memory, whatever becomes of the one that allocated it.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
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
#include <vector>

#include "device.h"

namespace {

using Status = int;
using Clock = std::chrono::steady_clock;
constexpr Status OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, UNAVAILABLE = 46, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, NOT_FOUND = 500, NOT_READY = 600;
constexpr unsigned EVENT_BLOCKS = 1, CONTEXT_BLOCKS = 4, POINTER_DEVICE = 9, MAX_DEVICES = 16;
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
    bool blocks = false;
    Stream* stream = nullptr;
    u64 position = 0;
    Clock::time_point time;
};

// The live allocations of one kind.
class Heap {
    std::mutex mutex;
    std::map<const u8*, Block> blocks;

public:
    // Filled with a pattern, so that nothing can rely on fresh memory being zero.
    u8* allocate(size_t bytes, int device) {
        u8* block = map(bytes, device, MAP_PRIVATE | MAP_ANONYMOUS, -1);
        return block ? static_cast<u8*>(memset(block, 0xa5, bytes)) : nullptr;
    }

    u8* map(size_t bytes, int device, int flags, int file) {
        u8* block = static_cast<u8*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, file, 0));
        if (block == MAP_FAILED) return nullptr;
        std::lock_guard<std::mutex> lock(mutex);
        blocks[block] = {block, bytes, device};
        return block;
    }

    void release(u8* block) {
        std::lock_guard<std::mutex> lock(mutex);
        const auto found = blocks.find(block);
        if (found == blocks.end()) violation("a free of memory that is not allocated");
        munmap(block, found->second.bytes);
        blocks.erase(found);
    }

    Block block_at(const u8* address) {
        std::lock_guard<std::mutex> lock(mutex);
        auto after = blocks.upper_bound(address);
        if (after == blocks.begin()) return {};
        const Block block = std::prev(after)->second;
        return address < block.start + block.bytes ? block : Block{};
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
// A context is its device's number plus one.
thread_local size_t current_context = 0;
thread_local std::vector<size_t> earlier_contexts;
std::atomic<unsigned> context_flags[MAX_DEVICES];

struct IpcHandle { char text[64]; };
struct Import { u8* block; int openings; };
std::mutex& ipc_mutex = *new std::mutex;
auto& exports = *new std::map<u8*, int>;
auto& imports = *new std::map<std::string, Import>;

int device_count() { return getenv("STAND_IN_DEVICES") ? atoi(getenv("STAND_IN_DEVICES")) : 1; }
int current_device() { return int(current_context) - 1; }

void note(const char* line) {
    static const int log = getenv("STAND_IN_LOG") ? open(getenv("STAND_IN_LOG"), O_WRONLY | O_APPEND | O_CREAT, 0600) : -1;
    if (log >= 0) dprintf(log, "%s\n", line);
}

// For every wait but an event's, which has a flag of its own.
void wait_in_context() {
    if (context_flags[current_device()] != CONTEXT_BLOCKS) note("spin");
}

// Counts a call, and gives its status if it is to do nothing.
std::optional<Status> enter(const char* name, bool needs_context) {
    static std::mutex& mutex = *new std::mutex;
    static auto& counts = *new std::map<std::string, int>;
    std::lock_guard<std::mutex> lock(mutex);
    note(name);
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
Status cuDeviceGetCount(int* count) { CALL_WITHOUT_CONTEXT(); *count = device_count(); return OK; }
Status cuDeviceGet(int* handle, int ordinal) { CALL_WITHOUT_CONTEXT(); *handle = ordinal; return ordinal >= 0 && ordinal < device_count() ? OK : INVALID_DEVICE; }
Status cuDeviceGetUuid(char* uuid, int handle) { CALL_WITHOUT_CONTEXT(); memset(uuid, 'a' + handle, 16); return OK; }
Status cuDeviceGetName(char* name, int size, int) { CALL_WITHOUT_CONTEXT(); snprintf(name, size, "stand-in driver (not a GPU)"); return OK; }
Status cuDevicePrimaryCtxSetFlags_v2(int handle, unsigned flags) { CALL_WITHOUT_CONTEXT(); context_flags[handle] = flags; return OK; }

Status cuDevicePrimaryCtxRetain(size_t* context, int handle) {
    CALL_WITHOUT_CONTEXT();
    *context = handle + 1;
    return getenv("STAND_IN_BROKEN") && atoi(getenv("STAND_IN_BROKEN")) == handle ? UNAVAILABLE : OK;
}

Status cuDevicePrimaryCtxRelease_v2(int) { CALL_WITHOUT_CONTEXT(); return OK; }
Status cuCtxSetCurrent(size_t context) { CALL_WITHOUT_CONTEXT(); current_context = context; return OK; }
Status cuCtxPushCurrent_v2(size_t context) { CALL_WITHOUT_CONTEXT(); earlier_contexts.push_back(current_context), current_context = context; return OK; }
Status cuCtxPopCurrent_v2(size_t* context) { CALL(); if (context) *context = current_context; current_context = earlier_contexts.back(), earlier_contexts.pop_back(); return OK; }
Status cuCtxSynchronize() { CALL(); return OK; }
Status cuMemGetInfo_v2(size_t* free, size_t* total) { CALL(); *total = MEMORY_BYTES, *free = getenv("STAND_IN_CROWDED") ? 1 : *total; return OK; }

Status cuModuleLoadData(const char** module, const char* ptx) { CALL(); *module = ptx; return OK; }

Status cuModuleGetFunction(const char** function, const char* module, const char* name) {
    CALL();
    *function = strstr(module, (std::string(".entry ") + name + "(").c_str());
    return *function ? OK : NOT_FOUND;
}

Status cuMemAlloc_v2(u8** block, size_t bytes) {
    CALL();
    if (bytes == 0) return INVALID_VALUE;
    return bytes <= MEMORY_BYTES && (*block = device.allocate(bytes, current_device())) ? OK : OUT_OF_MEMORY;
}

Status cuMemFree_v2(u8* block) {
    CALL();
    std::lock_guard<std::mutex> lock(ipc_mutex);
    if (auto exported = exports.extract(block)) close(exported.mapped());
    device.release(block);
    return OK;
}

Status cuMemGetAddressRange_v2(const u8** start, size_t* bytes, const u8* address) {
    CALL();
    const Block block = device.block_at(address);
    *start = block.start, *bytes = block.bytes;
    return block.bytes ? OK : NOT_FOUND;
}

Status cuPointerGetAttribute(int* value, unsigned attribute, const u8* address) {
    CALL();
    *value = device.block_at(address).device;
    return attribute == POINTER_DEVICE && device.room(address) ? OK : INVALID_VALUE;
}

// The allocation moves into a file, and keeps its address.
Status cuIpcGetMemHandle(IpcHandle* handle, u8* start) {
    CALL();
    const Block block = device.block_at(start);
    if (!block.bytes || block.start != start) return INVALID_VALUE;
    std::lock_guard<std::mutex> lock(ipc_mutex);
    if (!exports.count(start)) {
        const int file = exports[start] = memfd_create("device", MFD_CLOEXEC);
        if (write(file, start, block.bytes) != ssize_t(block.bytes)) violation("an allocation cannot be shared");
        mmap(start, block.bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0);
    }
    *handle = {};
    snprintf(handle->text, sizeof handle->text, "%d /proc/%d/fd/%d", block.device, getpid(), exports[start]);
    return OK;
}

// As with peer access, a handle opens in any device's context.
Status cuIpcOpenMemHandle_v2(u8** block, IpcHandle handle, unsigned) {
    CALL();
    const std::string text(handle.text, strnlen(handle.text, sizeof handle.text));
    char path[sizeof handle.text];
    struct stat status;
    int owner;
    if (sscanf(text.c_str(), "%d %63s", &owner, path) != 2 || stat(path, &status) != 0) return INVALID_VALUE;
    std::lock_guard<std::mutex> lock(ipc_mutex);
    Import& known = imports[std::to_string(status.st_ino) + " " + text];
    if (known.openings++ == 0) {
        const int file = open(path, O_RDWR);
        known.block = device.map(status.st_size, owner, MAP_SHARED, file);
        close(file);
    }
    *block = known.block;
    return OK;
}

Status cuIpcCloseMemHandle(u8* block) {
    CALL();
    std::lock_guard<std::mutex> lock(ipc_mutex);
    for (auto& [_, known] : imports) {
        if (known.block != block || known.openings == 0) continue;
        if (--known.openings == 0) device.release(block);
        return OK;
    }
    violation("a close of memory that is not open");
}

Status cuMemHostAlloc(u8** block, size_t bytes, unsigned) { CALL(); return (*block = pinned.allocate(bytes, 0)) ? OK : OUT_OF_MEMORY; }
Status cuMemFreeHost(u8* block) { CALL(); pinned.release(block); return OK; }

Status cuStreamCreate(Stream** stream, unsigned) { CALL(); *stream = new Stream; return OK; }
Status cuStreamDestroy_v2(Stream* stream) { CALL(); delete stream; return OK; }
Status cuEventCreate(Event** event, unsigned flags) { CALL(); *event = new Event{(flags & EVENT_BLOCKS) != 0}; return OK; }
Status cuEventDestroy_v2(Event* event) { CALL(); delete event; return OK; }

Status cuStreamSynchronize(Stream* stream) { CALL(); wait_in_context(); if (stream) stream->run_until(stream->pushed); return OK; }

Status cuEventRecord(Event* event, Stream* stream) {
    CALL();
    stream->push([event] { event->time = Clock::now(); });
    event->stream = stream;
    event->position = stream->pushed;
    return OK;
}

Status cuEventSynchronize(Event* event) {
    CALL();
    if (!event->blocks) note("spin");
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

static void check_room(const u8* address, size_t bytes) {
    if (device.room(address) < bytes) violation("a copy outside device memory");
}

Status cuMemcpyHtoD_v2(u8* to, const u8* from, size_t bytes) { CALL(); wait_in_context(); check_room(to, bytes); memcpy(to, from, bytes); return OK; }
Status cuMemcpyDtoH_v2(u8* to, const u8* from, size_t bytes) { CALL(); wait_in_context(); check_room(from, bytes); memcpy(to, from, bytes); return OK; }
Status cuMemsetD8_v2(u8* to, u8 value, size_t bytes) { CALL(); check_room(to, bytes); memset(to, value, bytes); return OK; }
Status cuMemcpyHtoDAsync_v2(u8* to, const u8* from, size_t bytes, Stream* stream) { CALL(); return queue_copy(stream, device, to, pinned, from, bytes); }
Status cuMemcpyDtoHAsync_v2(u8* to, const u8* from, size_t bytes, Stream* stream) { CALL(); return queue_copy(stream, pinned, to, device, from, bytes); }
Status cuMemcpyDtoDAsync_v2(u8* to, const u8* from, size_t bytes, Stream* stream) { CALL(); return queue_copy(stream, device, to, device, from, bytes); }

Status cuLaunchKernel(void*, u32 blocks, u32 grid_y, u32 grid_z, u32 threads, u32 block_y, u32 block_z, u32, Stream* stream, void** arguments, void**) {
    CALL();
    if (blocks == 0 || threads != THREADS || grid_y * grid_z * block_y * block_z != 1) return INVALID_VALUE;
    u8* base = *static_cast<u8**>(arguments[0]);
    const u64 tasks = *static_cast<u64*>(arguments[1]);
    const u32 task_count = *static_cast<u32*>(arguments[2]);
    const int own = current_device();
    stream->push([=] {
        wait_at_gate();
        run_grid({base, tasks, task_count, own}, blocks);
    });
    return OK;
}

}  // extern "C"

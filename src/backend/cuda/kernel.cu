// The one kernel, which runs a whole batch of plans. Each block takes one tile of one task.
//
// Every address is a 64-bit offset from `base`, which is 16-byte aligned. The host has checked
// all indices and bounds. `records.rs` mirrors the structs and constants here, and
// scripts/ptx.py turns this file into kernel.ptx. The tests also compile it as host C++.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
struct alignas(16) u128 { u32 part[4]; };

#ifndef CHECK_GLOBAL
#define CHECK_GLOBAL(address, bytes, alignment)
#define CHECK_SHARED(address, bytes, start)
#endif
#define INLINE static __device__ __forceinline__

#ifdef __CUDA_ARCH__
INLINE float half_to_float(u16 bits) { float value; asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits)); return value; }
INLINE u16 float_to_half(float value) { u16 bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); return bits; }
#endif

constexpr u32 THREADS = 256;
constexpr u32 IN_FLIGHT = 4;  // Words that a thread loads before it stores any.
constexpr u32 INTERLEAVE_TILE_BYTES = 32768;
constexpr u64 BLANK = ~0ull;
constexpr u64 NO_WEIGHTS = ~0ull;

enum Kind : u32 { COPY, SHIFTED_COPY, JOIN, SPLIT, CONVERT, REDUCE };
enum RowsKind : u32 { RANGE, INDEX, SPANS };
// The schema's dtypes, and then the quantised rows.
enum Format : u32 {
    NONE, BOOL, INT8, UINT8, INT16, UINT16, INT32, UINT32, INT64, UINT64, FLOAT16, BFLOAT16, FLOAT32, FLOAT64,
    INT8_ROWWISE = 64, INT4_ROWWISE
};
enum Combine : u32 { ADD, FMA, MAX };
enum PoolDivisor : u32 { ONE, COUNT, ROOT_OF_COUNT };

struct Task { u32 first_tile; Kind kind; u64 record; };
struct Divisor { u64 value, magic; };
struct Axis { Divisor count; u64 src_stride, dst_stride; };  // Innermost first.
struct Span { u64 first_step, dst_row, src_row, src_step; };

// One move, cut into words in destination order.
struct Copy {
    u64 src, dst, src_row_stride, dst_row_stride;  // src is BLANK for a fill.
    u64 words, run_bytes;
    Divisor run_words;
    u64 axes, rows, span_hints;  // Offsets of tables. A hint is the span that a tile starts in.
    u64 fill[2];
    u32 word_bytes, axis_count;
    RowsKind rows_kind;
    u32 unused;
};

// A move whose words are the elements of its result. A reduction's rows are its bags, and the table
// of rows holds their members.
struct Compute {
    Copy rows;
    u64 offsets, weights;
    Format from, via, to;
    Combine combine;
    PoolDivisor divisor;
    u32 unused;
};

// A transposition between contiguous lanes and wide rows, through shared memory.
// In its axes, the "source" stride is the lanes' and the "destination" stride the wide rows'.
struct Interleave {
    u64 wide_stride, rows;
    Divisor band_count, row_tiles;
    u64 bands, axes;
    u32 axis_count, granule_bytes;
};
// Neighbouring lanes that one block moves together. `owners` gives the lane of each granule of a row.
struct Band { u64 wide, lanes, owners; u32 width, width_magic, word_bytes, tile_rows, tile_rows_magic, unused; };
struct alignas(16) Lane { u64 start; u16 column, width; u32 width_magic; };

template <typename T> INLINE T load(const u8* base, u64 offset, u64 index = 0) {
    const u8* address = base + offset + index * sizeof(T);
    CHECK_GLOBAL(address, sizeof(T), alignof(T));
    return *reinterpret_cast<const T*>(address);
}

template <typename T> INLINE void store(u8* base, u64 offset, T value) {
    CHECK_GLOBAL(base + offset, sizeof(T), alignof(T));
    *reinterpret_cast<T*>(base + offset) = value;
}

// Divides `number` in place and returns the remainder. The magic is (2^64 - 1) / value, which
// makes the first guess exact or one short.
INLINE u64 divide(u64& number, Divisor by) {
    u64 quotient = __umul64hi(number, by.magic);
    u64 remainder = number - quotient * by.value;
    const bool short_by_one = remainder >= by.value;
    number = quotient + short_by_one;
    return short_by_one ? remainder - by.value : remainder;
}

// The magic is 2^31 / divisor + 1, which is exact while number * divisor < 2^31.
INLINE u32 divide_small(u32 number, u32 magic) { return __umulhi(2 * number, magic); }

// Peels a nest of axes off `index`, adding what they contribute to two offsets.
INLINE void walk_axes(const u8* base, u64 axes, u32 count, u64& index, u64& src, u64& dst) {
#pragma unroll 1
    for (u32 at = 0; at < count; at++) {
        const Axis axis = load<Axis>(base, axes, at);
        const u64 turn = divide(index, axis.count);
        src += turn * axis.src_stride;
        dst += turn * axis.dst_stride;
    }
}

// ---- Copies ----------------------------------------------------------------------------------

struct Position { u64 src, dst, word; bool blank; };  // A run's two starts, and a word within it.

INLINE Position locate(const u8* base, const Copy& copy, u32 tile, u64 index) {
    Position at = {copy.src, copy.dst, divide(index, copy.run_words), copy.src == BLANK};
    walk_axes(base, copy.axes, copy.axis_count, index, at.src, at.dst);
    u64 src_row = index, dst_row = index;
    if (copy.rows_kind == INDEX) {
        src_row = load<u64>(base, copy.rows, index);
    } else if (copy.rows_kind == SPANS) {
        u32 low = load<u32>(base, copy.span_hints, tile), high = load<u32>(base, copy.span_hints, tile + 1);
        while (low < high) {
            const u32 middle = high - (high - low) / 2;
            if (load<u64>(base, copy.rows + middle * sizeof(Span)) <= index) low = middle; else high = middle - 1;
        }
        const Span span = load<Span>(base, copy.rows, low);
        dst_row = span.dst_row + (index - span.first_step);
        src_row = span.src_row + (index - span.first_step) * span.src_step;
    }
    at.blank |= src_row == BLANK;
    at.src += src_row * copy.src_row_stride;
    at.dst += dst_row * copy.dst_row_stride;
    return at;
}

template <typename Word> INLINE Word fill_word(const Copy& copy, u64 byte) {
    return Word((byte & 8 ? copy.fill[1] : copy.fill[0]) >> (byte & 7) * 8);
}

template <> __device__ __forceinline__ u128 fill_word<u128>(const Copy& copy, u64) {
    return {{u32(copy.fill[0]), u32(copy.fill[0] >> 32), u32(copy.fill[1]), u32(copy.fill[1] >> 32)}};
}

INLINE u64 word_index(u32 tile, u32 turn) { return (u64(tile) * IN_FLIGHT + turn) * THREADS + threadIdx.x; }

// For moves whose every address is a multiple of the word.
template <typename Word> INLINE void copy_words(u8* base, const Copy& copy, u32 tile) {
    Word words[IN_FLIGHT];
    u64 places[IN_FLIGHT];
#pragma unroll
    for (u32 turn = 0; turn < IN_FLIGHT; turn++) {
        if (word_index(tile, turn) >= copy.words) break;
        const Position at = locate(base, copy, tile, word_index(tile, turn));
        const u64 byte = at.word * sizeof(Word);
        places[turn] = at.dst + byte;
        words[turn] = at.blank ? fill_word<Word>(copy, byte) : load<Word>(base, at.src + byte);
    }
#pragma unroll
    for (u32 turn = 0; turn < IN_FLIGHT; turn++) {
        if (word_index(tile, turn) >= copy.words) break;
        store(base, places[turn], words[turn]);
    }
}

// The 16 bytes that start `shift` bytes into a pair of words.
INLINE u128 shifted(u128 low, u128 high, u32 shift) {
    u32 parts[8] = {low.part[0],  low.part[1],  low.part[2],  low.part[3],
                    high.part[0], high.part[1], high.part[2], high.part[3]};
#pragma unroll
    for (u32 at = 0; at < 6; at++) parts[at] = shift & 8 ? parts[at + 2] : parts[at];
#pragma unroll
    for (u32 at = 0; at < 5; at++) parts[at] = shift & 4 ? parts[at + 1] : parts[at];
    u128 word;
#pragma unroll
    for (u32 at = 0; at < 4; at++) word.part[at] = __funnelshift_r(parts[at], parts[at + 1], (shift & 3) * 8);
    return word;
}

// Stores those bytes of an aligned word whose bits are set in `mask`.
INLINE void store_some(u8* base, u64 place, u128 word, u32 mask) {
    if (mask == 0xffff) return store(base, place, word);
#pragma unroll
    for (u32 at = 0; at < 4; at++) {
        const u32 bits = mask >> 4 * at & 15;
        if (bits == 15) {
            store(base, place + 4 * at, word.part[at]);
        } else if (bits != 0) {
#pragma unroll
            for (u32 byte = 0; byte < 4; byte++) {
                if (bits >> byte & 1) store(base, place + 4 * at + byte, u8(word.part[at] >> 8 * byte));
            }
        }
    }
}

// For long runs at odd addresses, with a fill of zero. Each thread owns one aligned 16-byte word
// of the destination, and builds it from the aligned source words that hold its bytes. Those stay
// within the input's slot, since slots are padded to 16 bytes.
INLINE void copy_shifted(u8* base, const Copy& copy, u32 tile) {
#pragma unroll 1
    for (u32 first = 0; first < IN_FLIGHT; first += 2) {
        u128 low[2] = {}, high[2] = {};
        u64 places[2] = {};
        u32 shifts[2] = {}, masks[2] = {};
#pragma unroll
        for (u32 turn = 0; turn < 2; turn++) {
            if (word_index(tile, first + turn) >= copy.words) break;
            const Position at = locate(base, copy, tile, word_index(tile, first + turn));
            const u64 place = (at.dst & ~15ull) + at.word * 16, run_end = at.dst + copy.run_bytes;
            if (place >= run_end) continue;
            const u32 begin = at.word == 0 ? at.dst & 15 : 0, end = run_end - place < 16 ? run_end - place : 16;
            const u64 src = at.src + (place - at.dst);
            places[turn] = place;
            masks[turn] = (1u << end) - (1u << begin);
            shifts[turn] = src & 15;
            if (!at.blank && shifts[turn] + begin < 16) low[turn] = load<u128>(base, src & ~15ull);
            if (!at.blank && shifts[turn] + end > 16) high[turn] = load<u128>(base, (src & ~15ull) + 16);
        }
#pragma unroll
        for (u32 turn = 0; turn < 2; turn++) {
            if (masks[turn] != 0) store_some(base, places[turn], shifted(low[turn], high[turn], shifts[turn]), masks[turn]);
        }
    }
}

// ---- Conversions and reductions --------------------------------------------------------------
//
// All arithmetic is spelt in intrinsics that round once, so that the compiler fuses nothing and
// the bits are the CPU's.

// A stored float, or a quantised code with its row's scale and bias.
struct Element { float value, scale, bias; };

// A scale lies after a row's codes, and so at any address.
template <u32 bytes> INLINE u32 load_unaligned(const u8* base, u64 offset) {
    if (offset % bytes == 0) return bytes == 4 ? load<u32>(base, offset) : load<u16>(base, offset);
    u32 word = 0;
#pragma unroll
    for (u32 at = 0; at < bytes; at++) word |= u32(load<u8>(base, offset + at)) << 8 * at;
    return word;
}

template <Format format> INLINE Element load_element(const u8* base, u64 row, u64 column, u64 columns) {
    if (format == FLOAT32) return {load<float>(base, row, column), 0, 0};
    if (format == FLOAT16) return {half_to_float(load<u16>(base, row, column)), 0, 0};
    if (format == BFLOAT16) return {__uint_as_float(u32(load<u16>(base, row, column)) << 16), 0, 0};
    if (format == INT8_ROWWISE) {
        const u32 scale = load_unaligned<4>(base, row + columns), bias = load_unaligned<4>(base, row + columns + 4);
        return {float(load<u8>(base, row, column)), __uint_as_float(scale), __uint_as_float(bias)};
    }
    const u16 scale = load_unaligned<2>(base, row + columns / 2), bias = load_unaligned<2>(base, row + columns / 2 + 2);
    return {float(load<u8>(base, row, column / 2) >> column % 2 * 4 & 15), half_to_float(scale), half_to_float(bias)};
}

// A quantised row gives what a bag of it alone sums to.
template <Format format> INLINE float value_of(Element element) {
    return format < INT8_ROWWISE ? element.value : __fmaf_rn(element.scale, element.value, __fadd_rn(0.0f, element.bias));
}

INLINE void store_word(u8* base, u64 place, u32 bytes, u64 word) {
    switch (bytes) {
        case 8: return store(base, place, word);
        case 4: return store(base, place, u32(word));
        case 2: return store(base, place, u16(word));
        default: return store(base, place, u8(word));
    }
}

INLINE u32 round_to_bfloat16(float value) {
    const u32 bits = __float_as_uint(value);
    return (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
}

// The bits of a result. Every NaN becomes the one quiet NaN.
INLINE u64 float_word(float value, Format via, Format to) {
    if (value != value) return to == FLOAT64 ? 0x7ff8ull << 48 : to == FLOAT32 ? 0x7fc00000 : to == FLOAT16 ? 0x7e00 : 0x7fc0;
    if (via == FLOAT16) value = half_to_float(float_to_half(value));
    if (via == BFLOAT16) value = __uint_as_float(round_to_bfloat16(value));
    switch (to) {
        case FLOAT16: return float_to_half(value);
        case BFLOAT16: return round_to_bfloat16(value) >> 16;
        case FLOAT32: return __float_as_uint(value);
        default: return __double_as_longlong(double(value));
    }
}

// On its way to 16 bits a double is rounded to odd, which keeps what the last rounding needs to know.
INLINE u64 double_word(double value, Format to) {
    if (to == FLOAT64 && value == value) return __double_as_longlong(value);
    float single = float(value);
    if (to != FLOAT32 && value == value && double(single) != value) {
        const bool overshot = value > 0 ? double(single) > value : double(single) < value;
        single = __uint_as_float((__float_as_uint(single) - overshot) | 1);
    }
    return float_word(single, NONE, to);
}

// The host has checked that an integer fits its new type.
INLINE u64 integer_word(const u8* base, u64 row, u64 column, Format from, Format to) {
    long long value;
    switch (from) {
        case BOOL: value = load<u8>(base, row, column) != 0; break;
        case INT8: value = load<signed char>(base, row, column); break;
        case UINT8: value = load<u8>(base, row, column); break;
        case INT16: value = load<short>(base, row, column); break;
        case UINT16: value = load<u16>(base, row, column); break;
        case INT32: value = load<int>(base, row, column); break;
        case UINT32: value = load<u32>(base, row, column); break;
        default: value = load<long long>(base, row, column);
    }
    if (to < FLOAT16) return value;
    const bool is_negative = from != UINT64 && value < 0;
    u64 magnitude = is_negative ? 0 - u64(value) : u64(value);
    if (magnitude >> 53 != 0 && to != FLOAT64) magnitude = (magnitude | ((magnitude & 0x7ff) + 0x7ff)) & ~0x7ffull;
    return double_word(is_negative ? -double(magnitude) : double(magnitude), to);
}

template <Format format> INLINE u64 lane_word(const u8* base, const Compute& task, const Position& at) {
    const Element element = load_element<format>(base, at.src, at.word, task.rows.run_words.value);
    return float_word(value_of<format>(element), task.via, task.to);
}

INLINE u64 converted_word(const u8* base, const Compute& task, const Position& at) {
    switch (task.from) {
        case FLOAT32: return lane_word<FLOAT32>(base, task, at);
        case FLOAT16: return lane_word<FLOAT16>(base, task, at);
        case BFLOAT16: return lane_word<BFLOAT16>(base, task, at);
        case INT8_ROWWISE: return lane_word<INT8_ROWWISE>(base, task, at);
        case INT4_ROWWISE: return lane_word<INT4_ROWWISE>(base, task, at);
        case FLOAT64: return double_word(load<double>(base, at.src, at.word), task.to);
        default: return integer_word(base, at.src, at.word, task.from, task.to);
    }
}

INLINE void convert(u8* base, const Compute& task, u32 tile) {
    const Copy& rows = task.rows;
#pragma unroll 1
    for (u32 turn = 0; turn < IN_FLIGHT && word_index(tile, turn) < rows.words; turn++) {
        const Position at = locate(base, rows, tile, word_index(tile, turn));
        const u64 word = at.blank ? rows.fill[0] : converted_word(base, task, at);
        store_word(base, at.dst + at.word * rows.word_bytes, rows.word_bytes, word);
    }
}

// One column of a bag that is not empty. Neighbouring threads read neighbouring columns of each row.
template <Format format> INLINE float pool(const u8* base, const Compute& task, u64 start, u64 end, u64 column) {
    const Copy& rows = task.rows;
    float sum = 0;
#pragma unroll 1
    for (u64 first = start; first < end; first += IN_FLIGHT) {
        Element elements[IN_FLIGHT] = {};
#pragma unroll
        for (u32 turn = 0; turn < IN_FLIGHT; turn++) {
            const u64 member = first + turn < end ? load<u64>(base, rows.rows, first + turn) : BLANK;
            if (member == BLANK) continue;
            elements[turn] = load_element<format>(base, rows.src + member * rows.src_row_stride, column, rows.run_words.value);
        }
#pragma unroll
        for (u32 turn = 0; turn < IN_FLIGHT; turn++) {
            if (first + turn >= end) break;
            const Element element = elements[turn];
            const float value = value_of<format>(element);
            if (task.combine == ADD) {
                sum = __fadd_rn(sum, value);
            } else if (task.combine == MAX) {
                sum = first + turn == start || value > sum ? value : sum;
            } else {
                const float weight = task.weights == NO_WEIGHTS ? 1.0f : load<float>(base, task.weights, first + turn);
                sum = format < INT8_ROWWISE
                    ? __fmaf_rn(weight, value, sum)
                    : __fmaf_rn(__fmul_rn(weight, element.scale), element.value, __fadd_rn(sum, __fmul_rn(weight, element.bias)));
            }
        }
    }
    if (task.divisor == ONE) return sum;
    return __fdiv_rn(sum, task.divisor == COUNT ? float(end - start) : __fsqrt_rn(float(end - start)));
}

INLINE void reduce(u8* base, const Compute& task, u32 tile) {
    const Copy& rows = task.rows;
    u64 bag = u64(tile) * THREADS + threadIdx.x;
    if (bag >= rows.words) return;
    const u64 column = divide(bag, rows.run_words);
    const u64 start = load<u64>(base, task.offsets, bag), end = load<u64>(base, task.offsets, bag + 1);
    u64 word = rows.fill[0];
    if (start < end) {
        float result;
        switch (task.from) {
            case FLOAT32: result = pool<FLOAT32>(base, task, start, end, column); break;
            case FLOAT16: result = pool<FLOAT16>(base, task, start, end, column); break;
            case BFLOAT16: result = pool<BFLOAT16>(base, task, start, end, column); break;
            case INT8_ROWWISE: result = pool<INT8_ROWWISE>(base, task, start, end, column); break;
            default: result = pool<INT4_ROWWISE>(base, task, start, end, column);
        }
        word = float_word(result, task.via, task.to);
    }
    store_word(base, rows.dst + bag * rows.dst_row_stride + column * rows.word_bytes, rows.word_bytes, word);
}

// ---- Interleaves -----------------------------------------------------------------------------

// One block's rows of one band. Shared memory holds them packed, in the wide rows' order.
struct Tile { u8* base; u8* shared; Band band; u64 wide_stride, lane_offset, first_row; u32 rows; };

// Permutes the 16-byte words of each 128 bytes, so that a column spreads over all the banks.
template <typename T> INLINE T& staged(const Tile& tile, u32 position) {
    const u32 mixed = position ^ ((position >> 7 ^ position >> 10 ^ position >> 13) & 7) << 4;
    CHECK_SHARED(tile.shared + mixed, sizeof(T), tile.shared);
    return *reinterpret_cast<T*>(tile.shared + mixed);
}

template <typename Word, bool joining> INLINE void move_wide_words(const Tile& tile) {
    const u32 bytes = tile.rows * tile.band.width, whole = bytes / sizeof(Word) * sizeof(Word);
    const auto place = [&](u32 position) {
        const u32 row = divide_small(position, tile.band.width_magic);
        return tile.band.wide + row * tile.wide_stride + (position - row * tile.band.width);
    };
    constexpr u32 stride = THREADS * sizeof(Word);
#pragma unroll 1
    for (u32 first = threadIdx.x * sizeof(Word); first < whole; first += IN_FLIGHT * stride) {
        Word words[IN_FLIGHT];
#pragma unroll
        for (u32 turn = 0; turn < IN_FLIGHT; turn++) {
            const u32 position = first + turn * stride;
            if (position < whole) words[turn] = joining ? staged<Word>(tile, position) : load<Word>(tile.base, place(position));
        }
#pragma unroll
        for (u32 turn = 0; turn < IN_FLIGHT; turn++) {
            const u32 position = first + turn * stride;
            if (position >= whole) break;
            if (joining) store(tile.base, place(position), words[turn]); else staged<Word>(tile, position) = words[turn];
        }
    }
    // Words cross rows where the band is the whole row, so the last tile may end within one.
    const u32 last = whole + threadIdx.x;
    if (last < bytes) {
        if (joining) store(tile.base, place(last), staged<u8>(tile, last)); else staged<u8>(tile, last) = load<u8>(tile.base, place(last));
    }
}

template <bool joining> INLINE void move_wide(const Tile& tile) {
    switch (tile.band.word_bytes) {
        case 16: return move_wide_words<u128, joining>(tile);
        case 8: return move_wide_words<u64, joining>(tile);
        case 4: return move_wide_words<u32, joining>(tile);
        case 2: return move_wide_words<u16, joining>(tile);
        default: return move_wide_words<u8, joining>(tile);
    }
}

// Up to 16 consecutive bytes of a lane, and a cursor over their places in shared memory.
struct Stretch {
    u64 place;
    u32 bytes, position, left_in_row, lane_width;

    __device__ __forceinline__ bool is_word() const { return bytes == 16 && place % 16 == 0; }

    __device__ __forceinline__ u32 next(u32 granule, u32 band_width) {
        const u32 current = position;
        position += granule;
        left_in_row -= granule;
        if (left_in_row == 0) {
            position += band_width - lane_width;
            left_in_row = lane_width;
        }
        return current;
    }
};

// Counting the tile's bytes lane by lane, the stretch that starts at `count`. Every lane holds a
// multiple of 16 bytes of a full tile, so no stretch crosses two.
template <typename Granule> INLINE Stretch stretch_at(const Tile& tile, u32 count) {
    const u32 column = divide_small(count, tile.band.tile_rows_magic);
    if (column >= tile.band.width) return {};
    const Lane lane = load<Lane>(tile.base, tile.band.lanes, load<u8>(tile.base, tile.band.owners, column / sizeof(Granule)));
    const u32 offset = count - lane.column * tile.band.tile_rows, held = tile.rows * lane.width;
    const u32 row = divide_small(offset, lane.width_magic), within = offset - row * lane.width;
    const u32 bytes = offset >= held ? 0 : held - offset < 16 ? held - offset : 16;
    const u64 place = lane.start + tile.lane_offset + tile.first_row * lane.width + offset;
    return {place, bytes, row * tile.band.width + lane.column + within, lane.width - within, lane.width};
}

template <typename Granule> union Granules { u128 word; Granule each[16 / sizeof(Granule)]; };

template <typename Granule, bool joining> INLINE void move_lane_granules(const Tile& tile) {
    constexpr u32 size = sizeof(Granule), stride = THREADS * 16;
#pragma unroll 1
    for (u32 first = threadIdx.x * 16; first < tile.band.tile_rows * tile.band.width; first += IN_FLIGHT * stride) {
        Stretch stretches[IN_FLIGHT];
        Granules<Granule> words[IN_FLIGHT];
#pragma unroll
        for (u32 turn = 0; turn < IN_FLIGHT; turn++) stretches[turn] = stretch_at<Granule>(tile, first + turn * stride);
#pragma unroll
        for (u32 turn = 0; turn < IN_FLIGHT; turn++) {
            if (joining && stretches[turn].is_word()) words[turn].word = load<u128>(tile.base, stretches[turn].place);
        }
#pragma unroll
        for (u32 turn = 0; turn < IN_FLIGHT; turn++) {
            Stretch& stretch = stretches[turn];
            if (stretch.is_word()) {
#pragma unroll
                for (u32 at = 0; at < 16 / size; at++) {
                    Granule& shared = staged<Granule>(tile, stretch.next(size, tile.band.width));
                    if (joining) shared = words[turn].each[at]; else words[turn].each[at] = shared;
                }
                if (!joining) store(tile.base, stretch.place, words[turn].word);
                continue;
            }
#pragma unroll 1
            for (u32 byte = 0; byte < stretch.bytes; byte += size) {
                Granule& shared = staged<Granule>(tile, stretch.next(size, tile.band.width));
                if (joining) shared = load<Granule>(tile.base, stretch.place + byte); else store(tile.base, stretch.place + byte, shared);
            }
        }
    }
}

template <bool joining> INLINE void move_lanes(const Tile& tile, u32 granule_bytes) {
    switch (granule_bytes) {
        case 16: return move_lane_granules<u128, joining>(tile);
        case 8: return move_lane_granules<u64, joining>(tile);
        case 4: return move_lane_granules<u32, joining>(tile);
        case 2: return move_lane_granules<u16, joining>(tile);
        default: return move_lane_granules<u8, joining>(tile);
    }
}

// Both sides of global memory are touched in order, in whole words; the scattering is done in
// shared memory. Neighbouring blocks take neighbouring bands of the same rows.
INLINE void run_interleave(u8* base, u8* shared, const Interleave& task, bool joining, u64 index) {
    Tile tile = {base, shared, load<Band>(base, task.bands, divide(index, task.band_count)), task.wide_stride, 0, 0, 0};
    tile.first_row = divide(index, task.row_tiles) * tile.band.tile_rows;
    tile.rows = task.rows - tile.first_row < tile.band.tile_rows ? task.rows - tile.first_row : tile.band.tile_rows;
    tile.band.wide += tile.first_row * task.wide_stride;
    walk_axes(base, task.axes, task.axis_count, index, tile.lane_offset, tile.band.wide);
    if (joining) move_lanes<true>(tile, task.granule_bytes); else move_wide<false>(tile);
    __syncthreads();
    if (joining) move_wide<true>(tile); else move_lanes<false>(tile, task.granule_bytes);
}

// ---- The kernel ------------------------------------------------------------------------------

extern "C" __global__ void __launch_bounds__(THREADS, 4) run_tasks(u8* base, u64 tasks, u32 task_count) {
    __shared__ u128 shared[INTERLEAVE_TILE_BYTES / 16];
    u32 low = 0, high = task_count - 1;
    while (low < high) {
        const u32 middle = high - (high - low) / 2;
        if (load<u32>(base, tasks + middle * sizeof(Task)) <= blockIdx.x) low = middle; else high = middle - 1;
    }
    const Task task = load<Task>(base, tasks, low);
    const u32 tile = blockIdx.x - task.first_tile;
    if (task.kind == JOIN || task.kind == SPLIT) {
        return run_interleave(base, reinterpret_cast<u8*>(shared), load<Interleave>(base, task.record), task.kind == JOIN, tile);
    }
    if (task.kind == CONVERT) return convert(base, load<Compute>(base, task.record), tile);
    if (task.kind == REDUCE) return reduce(base, load<Compute>(base, task.record), tile);
    const Copy copy = load<Copy>(base, task.record);
    if (task.kind == SHIFTED_COPY) return copy_shifted(base, copy, tile);
    switch (copy.word_bytes) {
        case 16: return copy_words<u128>(base, copy, tile);
        case 8: return copy_words<u64>(base, copy, tile);
        case 4: return copy_words<u32>(base, copy, tile);
        case 2: return copy_words<u16>(base, copy, tile);
        default: return copy_words<u8>(base, copy, tile);
    }
}

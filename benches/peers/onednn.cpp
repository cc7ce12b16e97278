// oneDNN's concat and reorder behind a C interface, so that it is timed like the other kernels.

#include <cstdint>
#include <memory>
#include <unordered_map>
#include <vector>

#include "oneapi/dnnl/dnnl.hpp"

using dnnl::memory;

// A tensor in memory that the caller owns. onednn_kernels.py mirrors it.
struct Operand {
  void *data;
  int64_t type;    // u8, f16, bf16, f32
  int64_t layout;  // row-major, NHWC, nChw8c, nChw16c
  int64_t rank;
  int64_t dims[DNNL_MAX_NDIMS];
};

enum Method : int64_t { kConcat, kReorderIntoWhole, kReorderOutOfWhole };

// Primitives with their arguments bound, so that running one looks nothing up.
struct Plan {
  dnnl::engine engine{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream{engine};
  std::vector<memory> memories;
  std::vector<std::pair<dnnl::primitive, std::vector<dnnl_exec_arg_t>>> steps;

  void add(const dnnl::primitive &primitive, const std::unordered_map<int, memory> &arguments) {
    auto &bound = steps.emplace_back(primitive, std::vector<dnnl_exec_arg_t>()).second;
    for (const auto &[role, argument] : arguments) {
      memories.push_back(argument);
      bound.push_back({role, argument.get()});
    }
  }
};

static memory::desc describe(const Operand &operand) {
  using Type = memory::data_type;
  using Tag = memory::format_tag;
  const memory::dims dims(operand.dims, operand.dims + operand.rank);
  const Type types[] = {Type::u8, Type::f16, Type::bf16, Type::f32};
  const Tag tags[] = {Tag::nhwc, Tag::nChw8c, Tag::nChw16c};
  if (operand.layout == 0) return {dims, types[operand.type], memory::dims()};
  if (operand.rank == 5) {
    // NHWC, with the parts of an element as a fifth axis.
    const int64_t pixel = dims[1] * dims[4], row = dims[3] * pixel;
    return {dims, types[operand.type], memory::dims{dims[2] * row, dims[4], row, pixel, 1}};
  }
  return {dims, types[operand.type], tags[operand.layout - 1]};
}

static void add_concat(Plan &plan, const memory &whole, const std::vector<memory> &pieces,
                       int axis) {
  std::vector<memory::desc> descs;
  std::unordered_map<int, memory> arguments{{DNNL_ARG_DST, whole}};
  for (const memory &piece : pieces) {
    arguments.emplace(DNNL_ARG_MULTIPLE_SRC + descs.size(), piece);
    descs.push_back(piece.get_desc());
  }
  plan.add(dnnl::concat({plan.engine, whole.get_desc(), axis, descs}), arguments);
}

// oneDNN has no split; its way is a reorder from a window of the whole for each piece.
static void add_reorders(Plan &plan, const memory &whole, const std::vector<memory> &pieces,
                         int axis, bool into_whole) {
  memory::dims offsets(whole.get_desc().get_ndims());
  for (const memory &piece : pieces) {
    const memory::dims dims = piece.get_desc().get_dims();
    const memory window = pieces.size() == 1
                              ? whole
                              : memory(whole.get_desc().submemory_desc(dims, offsets), plan.engine,
                                       whole.get_data_handle());
    const memory &from = into_whole ? piece : window, &to = into_whole ? window : piece;
    plan.add(dnnl::reorder(from, to), {{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}});
    offsets[axis] += dims[axis];
  }
}

// The operands are the whole and then its pieces. Returns null where oneDNN has no such primitive.
extern "C" Plan *plan_new(Method method, int64_t axis, const Operand *operands, int64_t count) {
  try {
    auto plan = std::make_unique<Plan>();
    const memory whole(describe(operands[0]), plan->engine, operands[0].data);
    std::vector<memory> pieces;
    for (int64_t at = 1; at < count; at++) {
      pieces.emplace_back(describe(operands[at]), plan->engine, operands[at].data);
    }
    if (method == kConcat) {
      add_concat(*plan, whole, pieces, axis);
    } else {
      add_reorders(*plan, whole, pieces, axis, method == kReorderIntoWhole);
    }
    return plan.release();
  } catch (const dnnl::error &) {
    return nullptr;
  }
}

// A failure shows as a wrong output, which the caller checks.
extern "C" void plan_run(Plan *plan) {
  for (const auto &[primitive, arguments] : plan->steps) {
    dnnl_primitive_execute(primitive.get(), plan->stream.get(), arguments.size(), arguments.data());
  }
  plan->stream.wait();
}

extern "C" void plan_free(Plan *plan) { delete plan; }

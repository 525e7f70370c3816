// Gated hyper-connections and the n-gram layer on the CPU. The GEMMs are most of the work, so plain
// loops around them serve both kernel sets.
#include <algorithm>
#include <cmath>

#include "kernels/device/cpu/cpu_device.h"
#include "kernels/hyper_connections/gates.h"
#include "kernels/hyper_connections/ngram_history.h"

namespace tessera::cpu {
namespace {

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

Norm of_stream(Norm norm, size_t start) { return {norm.weight + start, norm.eps}; }

// Joins the branch to one residual stream, and returns that stream.
std::span<float> join(const HyperConnections& streams, int row, int stream) {
  const size_t width = streams.branch.cols;
  const float* branch = row_of(streams.branch, row);
  const std::span x(row_of(streams.values, row) + stream * width, width);
  if (streams.fresh) {
    std::copy_n(branch, width, x.data());
  } else {
    const float gate = row_of(streams.gates, row)[stream];
    for (size_t col = 0; col < width; ++col) x[col] += gate * branch[col];
  }
  return x;
}

// Divides a workspace into tensors.
class Tensors {
 public:
  Tensors(void* workspace, int rows) : next_(static_cast<float*>(workspace)), rows_(rows) {}

  Tensor take(int cols) {
    const Tensor taken{next_, rows_, cols};
    next_ = row_of(taken, rows_);
    return taken;
  }

 private:
  float* next_;
  int rows_;
};

// One residual stream of one span, through the convolution.
class Convolution {
 public:
  Convolution(const NgramLayer& layer, const PlacedSpan& span, Tensor inputs, int stream)
      : layer_(layer),
        span_(span),
        inputs_(inputs),
        width_(layer.value.cols),
        start_(stream * width_) {}

  // Adds to `x`, which is the stream at that position.
  void add(int position, float* x, float* sums) const {
    std::fill_n(sums, width_, 0.0F);
    for (int tap = 0; tap < layer_.taps; ++tap) {
      const int from = position - (layer_.taps - 1 - tap) * layer_.dilation;
      if (from < 0) continue;
      const float* in = input(from);
      const float* kernel = layer_.kernel + start_ * layer_.taps + tap;
      for (size_t col = 0; col < width_; ++col) sums[col] += kernel[col * layer_.taps] * in[col];
    }
    for (size_t col = 0; col < width_; ++col) x[col] += sums[col] * sigmoid(sums[col]);
  }

  void keep_states() const {
    for (const auto [position, block] : span_.checkpoints)
      keep(position - layer_.history(), position, block);
    const int end = span_.position + certain_tokens(span_);
    keep(std::max(span_.position - span_.accepted_drafts, end - layer_.history()), end,
         span_.state);
    for (int draft = 0; draft < span_.drafts; ++draft)
      std::copy_n(input(end + draft), width_, logged_ngram(layer_, span_, draft) + start_);
  }

 private:
  const float* input(int position) const {
    return start_ + (position < span_.position
                         ? earlier_ngram(layer_, span_, position)
                         : row_of(inputs_, span_.row + position - span_.position));
  }

  void keep(int begin, int end, int block) const {
    for (int at = begin; at < end; ++at)
      std::copy_n(input(at), width_, kept_ngram(layer_, block, at) + start_);
  }

  const NgramLayer& layer_;
  const PlacedSpan& span_;
  Tensor inputs_;
  size_t width_, start_;
};

class CpuGatedHc {
 public:
  explicit CpuGatedHc(CpuDevice& device) : context_(device.context()), kernels_(device.kernels()) {}

  void run(const GatedHcMergeOp& op) {
    const auto& [streams, mixer, workspace, out] = op;
    context_.ran("gated_streams/cpu");
    const size_t width = out.cols;
    Tensors tensors(workspace, out.rows);
    const Tensor normed = tensors.take(streams.values.cols);
    const Tensor logits = tensors.take(streams.values.cols);
    const Tensor low = tensors.take(mixer.down->rows());
    const Tensor low_act = tensors.take(mixer.up->cols());
    for_streams(out.rows, [&](int row, int stream, int /*thread*/) {
      kernels_.normalise(join(streams, row, stream), of_stream(mixer.norm, stream * width),
                         row_of(normed, row) + stream * width);
    });
    multiply(normed, *mixer.down, low);
    for (int row = 0; row < out.rows; ++row)
      activate_low(row_of(low, row), low.cols, {row_of(low_act, row), row_of(low_act, row + 1)},
                   row_of(streams.gates, row));
    multiply(low_act, *mixer.up, logits);
    // A quarter of the columns to a task, so that one token is spread over the threads.
    for_streams(out.rows, [&](int row, int quarter, int /*thread*/) {
      for (size_t col = quarter * width / kStreams; col < (quarter + 1) * width / kStreams; ++col) {
        float sum = 0;
        for (size_t i = col; i < kStreams * width; i += width)
          sum += sigmoid(row_of(logits, row)[i]) * row_of(normed, row)[i];
        row_of(out, row)[col] = sum / kStreams;
      }
    });
  }

  void run(const NgramOp& op) {
    const auto& [streams, layer, batch, workspace] = op;
    context_.ran("ngrams/cpu");
    const size_t width = streams.branch.cols;
    const Tensor inputs = Tensors(workspace, streams.values.rows).take(streams.values.cols);
    scratch_.reserve(context_.pool.threads(), width);
    for_streams(inputs.rows, [&](int row, int stream, int thread) {
      add_gated_value(join(streams, row, stream), layer, row, stream * width,
                      row_of(inputs, row) + stream * width, scratch_.of(thread));
      row_of(streams.gates, row)[stream] = 0;
    });
    const auto& placed = static_cast<const CpuBatch&>(batch);
    for_streams(inputs.rows, [&](int index, int stream, int thread) {
      const QueryTile& token = placed.rows()[index];
      Convolution(layer, *token.span, inputs, stream)
          .add(token.position, row_of(streams.values, token.row) + stream * width,
               scratch_.of(thread));
    });
    for_streams(static_cast<int>(placed.spans().size()), [&](int span, int stream, int /*thread*/) {
      Convolution(layer, placed.spans()[span], inputs, stream).keep_states();
    });
  }

 private:
  template <class Body>
  void for_streams(int rows, const Body& body) {
    context_.pool.run(rows * kStreams, [&](int task, int thread) {
      body(task / kStreams, task % kStreams, thread);
    });
  }

  void multiply(Tensor x, const Matrix& w, Tensor out) {
    kernels_.gemm({x, &static_cast<const CpuMatrix&>(w), out}, Epilogue::kStore);
  }

  static void activate_low(const float* low, size_t count, std::span<float> low_act, float* gates) {
    for (size_t i = 0; i < count; ++i) {
      const float value = low[i] / kStreams;
      if (i < low_act.size())
        low_act[i] = value * sigmoid(value);
      else
        gates[i - low_act.size()] = 2 * sigmoid(value);
    }
  }

  // x += u, and normed = N(u).
  void add_gated_value(std::span<float> x, const NgramLayer& layer, int row, size_t start,
                       float* normed, float* query) const {
    kernels_.normalise({layer.key.row(row) + start, x.size()}, of_stream(layer.key_norm, start),
                       normed);
    kernels_.normalise(x, of_stream(layer.query_norm, start), query);
    double dot = 0;
    for (size_t col = 0; col < x.size(); ++col) dot += normed[col] * query[col];
    const float gate = sigmoid(signed_root(static_cast<float>(dot / std::sqrt(x.size()))));
    for (size_t col = 0; col < x.size(); ++col) {
      normed[col] = gate * layer.value.row(row)[col];
      x[col] += normed[col];
    }
    kernels_.normalise({normed, x.size()}, of_stream(layer.convolution_norm, start), normed);
  }

  Context& context_;
  KernelSet& kernels_;
  Scratch scratch_;
};

}  // namespace

template <>
size_t workspace_size(const GatedHcWorkspace& query) {
  return sizeof(float) * query.rows * (2 * kStreams * query.width + 2 * query.rank + kStreams);
}

template <>
void execute(CpuDevice& device, const GatedHcMixOp& op) {
  device.run(GatedHcMergeOp{op.streams, op.mixer, op.workspace, dense(op.out)});
}

template <>
void execute(CpuDevice& device, const GatedHcMergeOp& op) {
  device.state<CpuGatedHc>().run(op);
}

template <>
void execute(CpuDevice& device, const NgramOp& op) {
  device.state<CpuGatedHc>().run(op);
}

}  // namespace tessera::cpu

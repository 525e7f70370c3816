// Mamba-2 on the CPU. A thread scans one head of one span, a row of S at a time.
#include "kernels/linear_attention/mamba.h"

#include "kernels/device/cpu/cpu_device.h"
#include "kernels/linear_attention/cpu/mamba_scan.h"

namespace tessera::cpu {
namespace {

void scan_scalar(float* memory, const MambaToken& token, float* results) {
  for (const float x : token.x) {
    float sum = 0;
    for (int i = 0; i < kMambaStateSize; ++i, ++memory) {
      *memory = token.decay * *memory + token.step * x * token.b[i];
      sum += *memory * token.c[i];
    }
    *results++ = sum;
  }
}

class HeadScan {
 public:
  // `memory` has room for the head's S.
  HeadScan(MambaScan scan, const MambaPass& pass, const PlacedSpan& span, int head, float* memory)
      : scan_(scan),
        pass_(pass),
        span_(span),
        head_(head),
        first_(head * pass.shape().head_size),
        memory_(memory, static_cast<size_t>(pass.shape().head_size) * kMambaStateSize) {}

  void run() const {
    if (span_.position == 0)
      std::ranges::fill(memory_, 0);
    else
      std::copy_n(pass_.memory(span_.state, first_), memory_.size(), memory_.begin());
    // The drafts' results are not needed again, and the first token overwrites them.
    for (int draft = 0; draft < span_.accepted_drafts; ++draft)
      advance(pass_.logged_inputs(span_, draft), pass_.results(span_.row) + first_);
    for (int token = 0; token < span_.tokens; ++token) {
      advance(pass_.inputs(span_.row + token), pass_.results(span_.row + token) + first_);
      if (token + 1 == certain_tokens(span_)) save(span_.state);
      for (const auto [position, state_slot] : span_.checkpoints)
        if (position == span_.position + token + 1) save(state_slot);
    }
  }

 private:
  void save(int state_slot) const { std::ranges::copy(memory_, pass_.memory(state_slot, first_)); }

  void advance(const float* inputs, float* results) const {
    const float step = inputs[pass_.step_column(head_)];
    const float decay = std::exp(pass_.layer.decay_rate[head_] * step);
    const std::span x(inputs + first_, pass_.shape().head_size);
    scan_(memory_.data(),
          {x, inputs + pass_.b_column(head_), inputs + pass_.c_column(head_), step, decay},
          results);
  }

  MambaScan scan_;
  const MambaPass& pass_;
  const PlacedSpan& span_;
  int head_, first_;
  std::span<float> memory_;
};

}  // namespace

template <>
void execute(CpuDevice& device, const MambaOp& op) {
  const MambaPass pass(op);
  const MambaShape& shape = pass.shape();
  const CpuBatch& batch = own(op.batch);
  const auto spans = static_cast<int>(batch.spans().size());
  ThreadPool& pool = device.context().pool;
  const Tensor out = dense(op.out);

  device.for_rows(out, [&](int row, int /*thread*/) {
    for (int col = 0; col < pass.input_columns(); ++col)
      pass.prepare(*batch.rows()[row].span, row, col);
  });
  device.scratch().reserve(pool.threads(), static_cast<size_t>(shape.head_size) * kMambaStateSize);
  const MambaScan scan = device.uses_simd() ? simd_mamba_scan() : scan_scalar;
  pool.run(spans * shape.heads, [&](int task, int thread) {
    HeadScan(scan, pass, batch.spans()[task / shape.heads], task % shape.heads,
             device.scratch().of(thread))
        .run();
  });
  device.for_rows(out, [&](int row, int /*thread*/) {
    float* values = row_of(out, row);
    for (int col = 0; col < out.cols; ++col) values[col] = pass.gated(row, col);
    const size_t size = out.cols / shape.groups;
    for (size_t first = 0; first < size * shape.groups; first += size)
      device.kernels().normalise({values + first, size},
                                 {op.layer.norm.weight + first, op.layer.norm.eps}, values + first);
  });
  pool.run(spans, [&](int index, int /*thread*/) {
    const PlacedSpan& span = batch.spans()[index];
    for (int col = 0; col < pass.input_columns(); ++col)
      pass.advance(span, col, span.checkpoints.data(), span.checkpoints.size());
  });
}

}  // namespace tessera::cpu

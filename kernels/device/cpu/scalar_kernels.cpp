// The plain kernels: each formula as it is written, in f32, on weights in their file's layout.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "kernels/attention/cpu/key_tiles.h"
#include "kernels/device/cpu/kernel_set.h"
#include "kernels/quant/half.h"
#include "kernels/quant/quantise.h"

namespace tessera::cpu {
namespace {

float dot(const float* a, const float* b, size_t size) {
  return std::transform_reduce(a, a + size, b, 0.0F);
}

class FileMatrix final : public CpuMatrix {
 public:
  FileMatrix(std::span<const HostMatrix> parts, Form form) : CpuMatrix(form, parts.front().cols) {
    for (HostMatrix part : parts) {
      part.data = copies_.emplace_back(part.data, part.data + part.bytes()).data();
      parts_.push_back(part);
    }
  }

  size_t bytes() const override {
    size_t total = 0;
    for (const HostMatrix& part : parts_) total += part.bytes();
    return total;
  }

  void read_row(int row, float* out) const override {
    auto part = parts_.begin();
    for (; row >= part->rows; ++part) row -= part->rows;
    decode_row(*part, row, out);
  }

 private:
  std::vector<std::vector<uint8_t>> copies_;
  std::vector<HostMatrix> parts_;
};

class ScalarKernels final : public KernelSet {
 public:
  explicit ScalarKernels(Context& context) : context_(context) {}

  std::string instructions() const override { return "scalar"; }
  int lanes() const override { return 1; }

  std::unique_ptr<CpuMatrix> load(std::span<const HostMatrix> parts, Form form) override {
    return std::make_unique<FileMatrix>(parts, form);
  }

  void reserve(int /*rows*/) override {}

  void grouped_gemm(std::span<const GemmArgs> group, Epilogue epilogue) override {
    context_.ran("gemm/scalar");
    constexpr int kRun = 16;  // Threads then write to different cache lines.
    for (const GemmArgs& gemm : group) {
      scratch_.reserve(context_.pool.threads(), size_t{2} * gemm.x.cols);
      context_.pool.run(ceil_div(gemm.out.cols - gemm.first_col, kRun), [&](int run, int thread) {
        const int first = gemm.first_col + run * kRun;
        for (int row = first; row < std::min(gemm.out.cols, first + kRun); ++row)
          multiply_row(gemm.x, *gemm.w, row, gemm.out, epilogue, scratch_.of(thread));
      });
    }
  }

  void attention(const AttentionArgs& args) override {
    context_.ran(selects(args.options) ? "attention/selected-scalar" : "attention/scalar");
    const HeadShape& shape = args.batch.shape();
    const std::span<const QueryTile> tiles = query_tiles(args);
    scratch_.reserve(context_.pool.threads(),
                     size_t{2} * kPageTokens * shape.size + KeyTiles::scratch_floats(shape.size));
    context_.pool.run(static_cast<int>(tiles.size()) * shape.kv_heads, [&](int task, int thread) {
      attend(args, tiles[task / shape.kv_heads], task % shape.kv_heads, scratch_.of(thread));
    });
  }

  void normalise(std::span<const float> x, Norm norm, float* out) const override {
    if (norm.weight == nullptr) {
      std::memmove(out, x.data(), x.size_bytes());
      return;
    }
    const float mean = dot(x.data(), x.data(), x.size()) / static_cast<float>(x.size());
    const float gain = 1 / std::sqrt(mean + norm.eps);
    for (size_t i = 0; i < x.size(); ++i) out[i] = x[i] * gain * norm.weight[i];
  }

  void soft_cap(std::span<float> x, float cap) const override {
    for (float& value : x) value = cap * std::tanh(value / cap);
  }

  void to_f16(std::span<const float> x, uint16_t* out) const override {
    std::ranges::transform(x, out, float_to_f16);
  }

  uint16_t to_q8(const float* x, int8_t* codes) const override {
    const uint16_t scale = float_to_f16(largest_in_group(x) / 127);
    const float step = f16_to_float(scale);
    for (int i = 0; i < kGroupSize; ++i)
      codes[i] =
          static_cast<int8_t>(step > 0 ? std::clamp(std::lrint(x[i] / step), -127L, 127L) : 0);
    return scale;
  }

  double sum_exp(std::span<const float> x, float shift) const override {
    double sum = 0;
    for (const float value : x) sum += std::exp(value - shift);
    return sum;
  }

 private:
  // One query's online softmax over the keys so far.
  struct Softmax {
    float peak;
    float total = 1;

    void add(float score, const float* value, std::span<float> mean) {
      const float new_peak = std::max(peak, score);
      const float weight = std::exp(score - new_peak);
      total = total * std::exp(peak - new_peak) + weight;
      peak = new_peak;
      const float share = weight / total;
      for (size_t i = 0; i < mean.size(); ++i) mean[i] += share * (value[i] - mean[i]);
    }
  };

  static void multiply_row(Tensor x, const CpuMatrix& w, int row, Tensor out, Epilogue epilogue,
                           float* weights) {
    float* up = weights + x.cols;
    w.read_row(row, weights);
    if (epilogue == Epilogue::kGate) w.read_row(w.rows() + row, up);
    for (int token = 0; token < x.rows; ++token) {
      const float* input = row_of(x, token) + w.first_col(row);
      const float sum = dot(input, weights, w.cols());
      float& result = row_of(out, token)[row];
      switch (epilogue) {
        case Epilogue::kStore: result = sum; break;
        case Epilogue::kAdd: result += sum; break;
        case Epilogue::kGate:
          result = activated(w.activation(), sum, dot(input, up, w.cols()));
          break;
      }
    }
  }

  void attend(const AttentionArgs& args, const QueryTile& tile, int kv_head, float* keys) {
    const int group = args.batch.group();
    const size_t size = args.batch.shape().size;
    const size_t out_size = value_size(args.batch.shape().size);
    const size_t first_head = static_cast<size_t>(kv_head) * group;
    float* values = keys + kPageTokens * size;
    std::vector<Softmax> softmaxes;
    for (int token = 0; token < tile.tokens; ++token) {
      std::fill_n(row_of(args.out, tile.row + token) + first_head * out_size, group * out_size,
                  0.0F);
      for (int head = 0; head < group; ++head)
        softmaxes.push_back({sink_of(args.options, kv_head * group + head)});
    }

    const KeyTiles key_tiles(args, tile, kv_head);
    for (int index = 0; index < key_tiles.count(); ++index) {
      const KeyTile seen = key_tiles.load(index, context_, values + kPageTokens * size);
      for (size_t i = 0; i < seen.keys * size; ++i) {
        keys[i] = seen.page.keys.value(seen.first_slot * size + i);
        values[i] = seen.page.values.value(seen.first_slot * size + i);
      }
      for (int query = 0; query < tile.tokens * group; ++query) {
        const int token = query / group;
        const size_t head = first_head + query % group;
        const float* q = row_of(args.queries, tile.row + token) + head * size;
        const std::span out(row_of(args.out, tile.row + token) + head * out_size, out_size);
        const int end = seen.end_for(tile.position + token);
        for (int key = seen.begin_for(tile.position + token); key < end; ++key)
          softmaxes[query].add(args.options.scale * dot(q, keys + key * size, size),
                               values + key * size, out);
      }
    }
  }

  Context& context_;
  Scratch scratch_;
};

}  // namespace

std::unique_ptr<KernelSet> scalar_kernels(Context& context) {
  return std::make_unique<ScalarKernels>(context);
}

}  // namespace tessera::cpu

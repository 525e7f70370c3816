#include "models/layers/latent_attention.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/quant/half.h"
#include "models/layers/decoder.h"
#include "weights/file.h"

namespace tessera {
namespace {

constexpr float kLowRankEps = 1e-6F;  // transformers' norms here ignore the model's epsilon.

int read_key_size(const Settings& settings) {
  require_size(settings, {"attention.kv_lora_rank", "kv_lora_rank"}, kLatentSize);
  require_size(settings, {"rope.dimension_count", "qk_rope_head_dim"}, kRopeColumns);
  const Name key{"attention.key_length_mla", "qk_nope_head_dim"};
  const int size = settings.size(key) + (settings.format() == FileFormat::kGguf ? 0 : kRopeColumns);
  if (size <= kRopeColumns) settings.reject(key, "leaves only the columns for RoPE");
  return size;
}

// A block of zero bytes holds zeros in every type, so the file's codes are kept.
const MatrixWeight* pad_columns(WeightSet& weights, const HostMatrix& rows, int cols, int blocks) {
  const HostMatrix padded{rows.type, rows.rows, cols};
  const auto write = [padded](const HostMatrix& source, uint8_t* out) {
    for (int row = 0; row < source.rows; ++row)
      std::memcpy(out + row * padded.row_bytes(), some_rows(source, row, 1).data,
                  source.row_bytes());
  };
  return weights.diagonal_stack(padded, blocks, Derivation{rows, write});
}

// From the rows `part` of each head, with zeros up to `cols`.
const MatrixWeight* transpose_heads(WeightSet& weights, const HostMatrix& rows, int heads,
                                    Columns part, int cols) {
  const auto write = [=](const HostMatrix& source, uint8_t* out) {
    auto* block = reinterpret_cast<uint16_t*>(out);
    std::vector<float> values(source.cols);
    for (int head = 0; head < heads; ++head, block += values.size() * cols)
      for (int row = 0; row < part.count; ++row) {
        decode_row(source, source.rows / heads * head + part.first + row, values.data());
        for (size_t i = 0; i < values.size(); ++i) block[i * cols + row] = float_to_f16(values[i]);
      }
  };
  return weights.diagonal_stack({TensorType::F16, heads * rows.cols, cols}, heads,
                                Derivation{rows, write});
}

// The rows `part` of each head.
const MatrixWeight* gather_heads(WeightSet& weights, const HostMatrix& rows, int heads,
                                 Columns part) {
  const auto write = [=](const HostMatrix& source, uint8_t* out) {
    for (int head = 0; head < heads; ++head) {
      const HostMatrix own = some_rows(source, source.rows / heads * head + part.first, part.count);
      out = std::copy_n(own.data, own.bytes(), out);
    }
  };
  return weights.diagonal_stack({rows.type, heads * part.count, rows.cols}, heads,
                                Derivation{rows, write});
}

}  // namespace

LatentAttention::LatentAttention(const Settings& settings, WeightSet& weights, ModelShape& shape)
    : hidden_size_(shape.hidden_size),
      query_rank_(settings.size({"attention.q_lora_rank", "q_lora_rank"})),
      all_heads_(settings.size({"attention.head_count", "num_attention_heads"})),
      key_size_(read_key_size(settings)),
      value_size_(settings.size({"attention.value_length_mla", "v_head_dim"})),
      heads_(weights.shard().part(all_heads_, value_size_, "heads")),
      rope_(read_rope(settings, weights, kRopeColumns)),
      pairs_(settings.flag({"", "rope_interleave"}, true) ? RopePairs::kAdjacent
                                                          : RopePairs::kSplit) {
  if (int64_t{all_heads_} * std::max({key_size_, value_size_, kLatentKeySize}) > 1 << 20)
    settings.reject({"attention.head_count", "num_attention_heads"}, "is too large for such heads");
  const auto scales_scores = [&](const std::string& section) {
    return settings.has({"rope.scaling.yarn_log_multiplier", section + ".mscale_all_dim"});
  };
  if (rope_.gain != 1 || scales_scores("rope_scaling") || scales_scores("rope_parameters"))
    refuse(settings.path(), "latent attention with YaRN is not supported");
  const int per_head = heads_.count * std::max(key_size_, value_size_);
  shape.context = rope_.context;
  shape.attention = {{heads_.count, 1, kLatentKeySize}};
  shape.projection_width = std::max(shape.projection_width, query_rank_ + kLatentKeySize);
  shape.branch_width = std::max(shape.branch_width, heads_.count * kLatentSize);
  shape.activation_width = std::max(
      {shape.activation_width, hidden_size_, query_rank_, per_head, heads_.count * kLatentKeySize});
  low_rank_ = shape.add_tensor_workspace(query_rank_);
  per_head_ = shape.add_tensor_workspace(per_head);
}

LatentAttention::Weights LatentAttention::read(WeightSet& weights, const Name& prefix) const {
  const auto name = [&](const std::string& gguf, const std::string& safetensors) {
    return within(prefix, "attn_" + gguf + ".weight", safetensors + ".weight");
  };
  const NormReader norm{weights, kLowRankEps};
  Weights w{
      .compress =
          weights.matrix(hidden_size_, {{name("q_a", "q_a_proj"), query_rank_},
                                        {name("kv_a_mqa", "kv_a_proj_with_mqa"), kLatentKeySize}}),
      .query_norm = norm(name("q_a_norm", "q_a_layernorm"), query_rank_),
      .latent_norm = norm(name("kv_a_norm", "kv_a_layernorm"), kLatentSize),
      .queries =
          weights.matrix(query_rank_, {{name("q_b", "q_b_proj"), int64_t{all_heads_} * key_size_}}),
      .out = weights.matrix(all_heads_ * value_size_, {{name("output", "o_proj"), hidden_size_}}),
      .frequencies = weights.constant(rope_.frequencies)};
  weights.shard_outputs(w.queries, {heads_.times(key_size_)});
  weights.shard_inputs(w.out, {heads_.times(value_size_)});
  read_blocks(weights, prefix, w);
  return w;
}

// GGUF holds Wkb^T and Wvb. safetensors hold each head's Wkb and then its Wvb.
void LatentAttention::read_blocks(WeightSet& weights, const Name& prefix, Weights& w) const {
  const auto own_heads = [&](const Name& name, const std::vector<int64_t>& shape) {
    const HostMatrix all = weights.take(name, shape);
    const Columns own = heads_.times(all.rows / all_heads_);
    return some_rows(all, own.first, own.count);
  };
  const int unrotated = key_size_ - kRopeColumns;
  if (const Name both = within(prefix, "attn_kv_b.weight", "kv_b_proj.weight"); weights.has(both)) {
    const HostMatrix rows =
        own_heads(both, {int64_t{all_heads_} * (unrotated + value_size_), kLatentSize});
    w.absorb = transpose_heads(weights, rows, heads_.count, {0, unrotated}, key_size_);
    w.values = gather_heads(weights, rows, heads_.count, {unrotated, value_size_});
    return;
  }
  const Name keys = within(prefix, "attn_k_b.weight", "kv_b_proj.weight");
  const Name values = within(prefix, "attn_v_b.weight", "kv_b_proj.weight");
  w.absorb = pad_columns(weights, own_heads(keys, {all_heads_, kLatentSize, unrotated}), key_size_,
                         heads_.count);
  w.values = weights.diagonal_stack(own_heads(values, {all_heads_, value_size_, kLatentSize}),
                                    heads_.count);
}

void LatentAttention::attend(Step& s, const Normed& h, const Weights& w, Tensor x) const {
  const int heads = heads_.count;
  const Tensor compressed = s.project(h, *w.compress);
  Tensor low_rank{compressed.data, 1, query_rank_};  // A lone row's columns are dense already.
  if (compressed.rows > 1) {
    low_rank = s.tensor(low_rank_, query_rank_);
    s.device().run(CopyColumnsOp{columns(compressed, 0, query_rank_), {}, low_rank});
  }
  const Tensor q = s.project(s.rms_norm(low_rank, w.query_norm), *w.queries,
                             s.tensor(per_head_, heads * key_size_));
  const Tensor absorbed = s.project(q, *w.absorb, s.new_branch(heads * kLatentSize));
  const Activations queries = s.new_activations(heads * kLatentKeySize);
  s.device().run(RopeCacheLatentOp{absorbed, q, columns(compressed, query_rank_, kLatentKeySize),
                                   w.latent_norm.on_device(), address_of(w.frequencies), pairs_,
                                   s.batch(), s.cache(), queries});
  if (!s.output_is_needed()) return;

  const Activations latents = s.new_activations(heads * kLatentSize);
  const AttentionOptions options{1 / std::sqrt(static_cast<float>(key_size_))};
  s.device().run(AttentionOp{queries, options, s.batch(), s.cache(), latents});
  const Tensor values = s.tensor(per_head_, heads * value_size_);
  const Activations attended = s.new_activations(values.cols);
  s.device().run(
      BiasGemmOp{.x = latents, .w = *w.values->loaded, .workspace = values, .out = attended});
  s.add_projection(x, attended, *w.out);
}

}  // namespace tessera

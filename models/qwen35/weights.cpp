// Conversion to GGUF adds 1 to most norms, turns A_log into a rate, and reorders the value heads.
// Safetensors get the first two here. The order of the heads is an argument of the op.
#include "models/qwen35/weights.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "models/family.h"

namespace tessera::qwen35 {
namespace {

// Some trainers repeat the prefix when they save a model.
std::string find_root(const WeightSet& weights) {
  std::string root = "model.";
  while (weights.has_any({"", root + "language_model."})) root += "language_model.";
  return root;
}

}  // namespace

// The parts of a stacked matrix, and the columns of each in the GEMM's output.
struct Reader::Stack {
  std::vector<HostMatrix> parts;
  int width = 0;

  Columns add(const HostMatrix& part) {
    parts.push_back(part);
    width += part.rows;
    return {width - part.rows, part.rows};
  }

  Columns add(std::span<const Rows> projections, const std::vector<Columns>& runs) {
    Rows all;
    for (const Rows& rows : projections) all.insert(all.end(), rows.begin(), rows.end());
    const int first = width;
    for (const HostMatrix& part : select_rows(all, runs)) add(part);
    return {first, width - first};
  }
};

Reader::Reader(const Settings& settings, const Config& config, WeightSet& weights)
    : settings_(settings),
      config_(config),
      weights_(weights),
      gguf_(settings.format() == FileFormat::kGguf),
      root_(find_root(weights)),
      mtp_root_(weights.has_any({"", "model.mtp."}) ? "model.mtp." : "mtp.") {
  for (const char* unused :
       {"model.visual.", "model.language_model.visual.", "visual.", "mtp.", "model.mtp."})
    weights.skip_all({"", unused});
  for (const char* unused : {"v.", "mm.", "mtp."})
    weights.skip_all({unused, ""});  // In Ollama's files.
  for (int layer = config.layers(); layer < config.stored_layers; ++layer)
    weights.skip_all({fmt::format("blk.{}.", layer), ""});
}

// Names and shapes.

Name Reader::global(const std::string& gguf, const std::string& safetensors) const {
  return {gguf, root_ + safetensors};
}

Name Reader::name(const std::string& gguf, const std::string& safetensors) const {
  return {layer_.gguf + "." + gguf, layer_.safetensors + "." + safetensors};
}

Name Reader::mtp_name(const std::string& gguf, const std::string& safetensors) const {
  return {name("nextn." + gguf, "").gguf, mtp_root_ + safetensors};
}

Name Reader::mtp_weight(const std::string& gguf, const std::string& safetensors) const {
  return mtp_name(gguf + ".weight", safetensors + ".weight");
}

Name Reader::weight(const std::string& gguf, const std::string& safetensors) const {
  return name(gguf + ".weight", safetensors + ".weight");
}

// The shape that the file has, or else the first, for the message that refuses it.
Reader::Shape Reader::shape_among(const Name& name, std::initializer_list<Shape> shapes) const {
  const Shape& stored = weights_.shape_of(name);
  return std::ranges::count(shapes, stored) > 0 ? stored : *shapes.begin();
}

NormWeight Reader::norm(const Name& name, int size, int streams) {
  std::vector<float> values =
      weights_.read_array(name, shape_among(name, {{int64_t{streams} * size}, {streams, size}}));
  if (!gguf_)
    for (float& value : values) value += 1;
  return {weights_.learned(std::move(values)), config_.eps};
}

std::vector<float> Reader::read_convolution(const Name& name, int channels, int taps) {
  return weights_.read_array(name, shape_among(name, {{channels, taps}, {channels, 1, taps}}));
}

// The model.

const MatrixWeight* Reader::embedding() {
  return weights_.token_matrix(config_.hidden_size, {embedding_name(), vocab()});
}

const MatrixWeight* Reader::output(const MatrixWeight& embedding) {
  return read_output(settings_, weights_, embedding_name(), embedding, gguf_);
}

void Reader::begin_layer(int index) {
  layer_ = global(fmt::format("blk.{}", index), fmt::format("layers.{}", index));
  recurrent_ = config_.recurrent[index];
  weights_.begin_layer(index);
}

void Reader::begin_mtp_layer() {
  layer_ = {fmt::format("blk.{}", config_.layers()), mtp_root_ + "layers.0"};
  recurrent_ = false;
}

SequenceWeights Reader::sequence() {
  SequenceWeights w;
  Stack in;
  if (recurrent_) {
    w.between = delta(in);
    w.out = weights_.matrix(config_.stored_delta.value_width(),
                            {{weight("ssm_out", "linear_attn.out_proj"), config_.hidden_size}});
    weights_.shard_inputs(w.out, own_value_heads(kDeltaHeadSize));
  } else {
    w.between = attention(in);
    w.out = weights_.matrix(config_.query_width(),
                            {{weight("attn_output", "self_attn.o_proj"), config_.hidden_size}});
    weights_.shard_inputs(w.out, {config_.head_shard.queries});
  }
  // The ops read rows four values at a time, so pad the GEMM's output to a multiple of 4.
  if (const int rest = in.width % 4; rest > 0) in.add(some_rows(in.parts.front(), 0, 4 - rest));
  w.in_width = in.width;
  w.in = weights_.stack(std::move(in.parts));
  return w;
}

// Qwen3-Next has one tensor for several projections, with so many rows of each for every key head.
std::vector<Reader::Rows> Reader::by_key_head(const Name& name, const std::vector<int>& sizes) {
  const int heads = config_.stored_delta.key_heads;
  const HostMatrix all = weights_.take(
      name, {int64_t{heads} * std::reduce(sizes.begin(), sizes.end()), config_.hidden_size});
  std::vector<Rows> projections(sizes.size());
  for (int row = 0; row < all.rows;)
    for (size_t i = 0; i < sizes.size(); row += sizes[i++])
      projections[i].push_back(some_rows(all, row, sizes[i]));
  return projections;
}

std::vector<Reader::Rows> Reader::separately(const std::vector<Part>& parts, const Name& merged) {
  std::vector<Rows> projections;
  for (const HostMatrix& part : weights_.take_parts(config_.hidden_size, parts, merged))
    projections.push_back({part});
  return projections;
}

std::vector<Columns> Reader::own_value_heads(int size) const {
  const DeltaShape whole = config_.stored_delta;
  if (config_.delta.heads == DeltaNet::Heads::kGrouped)
    return {config_.key_heads.times(whole.group() * size)};
  std::vector<Columns> runs;
  for (int first = 0; first < whole.value_heads; first += whole.key_heads)
    runs.push_back(config_.key_heads.after(first).times(size));
  return runs;
}

DeltaWeights Reader::delta(Stack& in) {
  const DeltaShape shape = config_.stored_delta;
  const int values = shape.group() * kDeltaHeadSize;
  const Name qkvz = weight("ssm_in", "linear_attn.in_proj_qkvz");
  const Name ba = weight("ssm_ba", "linear_attn.in_proj_ba");
  const std::vector<Rows> wide =
      weights_.has(qkvz)
          ? by_key_head(qkvz, {kDeltaHeadSize, kDeltaHeadSize, values, values})
          : separately({{weight("attn_qkv", "linear_attn.in_proj_qkv"), shape.conv_width()},
                        {weight("attn_gate", "linear_attn.in_proj_z"), shape.value_width()}},
                       weight("attn_qkv_gate", ""));
  const std::vector<Rows> narrow =
      weights_.has(ba)
          ? by_key_head(ba, {shape.group(), shape.group()})
          : separately({{weight("ssm_beta", "linear_attn.in_proj_b"), shape.value_heads},
                        {weight("ssm_alpha", "linear_attn.in_proj_a"), shape.value_heads}},
                       weight("ssm_beta_alpha", ""));
  std::vector<float> rates =
      weights_.read_vector({name("ssm_a", "linear_attn.A_log"), shape.value_heads});
  if (!gguf_)
    for (float& rate : rates) rate = -std::exp(rate);
  const Name bias =
      name(weights_.has(name("ssm_dt", "")) ? "ssm_dt" : "ssm_dt.bias", "linear_attn.dt_bias");
  const std::vector<float> conv =
      read_convolution(weight("ssm_conv1d", "linear_attn.conv1d"), shape.conv_width(), kDeltaTaps);

  const Columns keys = config_.key_heads.times(kDeltaHeadSize);
  const std::vector<Columns> heads = own_value_heads(1), gates = own_value_heads(kDeltaHeadSize);
  std::vector<Columns> qkv = {keys, keys.after(shape.key_width())};
  for (const Columns run : gates) qkv.push_back(run.after(2 * shape.key_width()));
  return {.qkv = in.add(std::span(wide).first(wide.size() - 1), qkv),
          .z = in.add(std::span(wide).last(1), gates),
          .alpha = in.add(std::span(narrow).last(1), heads),
          .beta = in.add(std::span(narrow).first(1), heads),
          .conv = weights_.learned(select_rows(conv, qkv, kDeltaTaps)),
          .decay_rate = weights_.learned(select_rows(rates, heads)),
          .decay_bias =
              weights_.learned(select_rows(weights_.read_vector({bias, shape.value_heads}), heads)),
          .norm = {weights_.array(weight("ssm_norm", "linear_attn.norm"), {kDeltaHeadSize}),
                   config_.eps}};  // The one norm that both formats store with no offset of 1.
}

AttentionWeights Reader::attention(Stack& in) {
  const int size = config_.heads.size;
  const auto [whole, own, queries, keys] = config_.head_shard;
  const std::vector<HostMatrix> qkv = weights_.take_parts(
      config_.hidden_size,
      {{weight("attn_q", "self_attn.q_proj"), int64_t{2} * config_.query_width()},
       {weight("attn_k", "self_attn.k_proj"), config_.key_width()},
       {weight("attn_v", "self_attn.v_proj"), config_.key_width()}},
      weight("attn_qkv", ""));
  // Wq has each head's query and then its gate. Here the gates come first, so that rows of one type
  // stay together, and the queries lie beside the keys.
  for (const int half : {size, 0})
    for (int col = queries.first; col < queries.first + queries.count; col += size)
      in.add(some_rows(qkv[0], 2 * col + half, size));
  in.add(some_rows(qkv[1], keys.first, keys.count));
  in.add(some_rows(qkv[2], keys.first, keys.count));
  std::vector<float> frequencies = config_.rope.frequencies;
  if (config_.indexer)  // See rope_position().
    for (const int pairs : {config_.rope.sections.rows, config_.rope.sections.columns})
      frequencies.push_back(static_cast<float>(pairs));
  AttentionWeights w{.gates = {0, queries.count},
                     .qkv = {queries.count, in.width - queries.count},
                     .heads = {.q_norm = norm(weight("attn_q_norm", "self_attn.q_norm"), size),
                               .k_norm = norm(weight("attn_k_norm", "self_attn.k_norm"), size),
                               .frequencies = weights_.constant(frequencies),
                               .rope_gain = config_.rope.gain,
                               .unrotated = size - config_.rotated(),
                               .sections = config_.rope.sections}};
  if (config_.indexer) add_indexer(*config_.indexer, in, w);
  return w;
}

void Reader::add_indexer(const BlockIndexer& indexer, Stack& in, AttentionWeights& w) {
  const auto own = [&](const std::string& gguf, const std::string& safetensors) {
    return weight("indexer." + gguf, "self_attn.indexer." + safetensors);
  };
  const std::vector<HostMatrix> qk =
      weights_.take_parts(config_.hidden_size,
                          {{own("q_proj", "index_qk_proj"), int64_t{indexer.heads} * indexer.size},
                           {own("k_proj", "index_qk_proj"), indexer.size}},
                          own("", "index_qk_proj"));
  w.index_queries = in.add(qk[0]);
  w.index_key = in.add(qk[1]);
  w.index_query_norm = norm(own("q_norm", "q_layernorm"), indexer.size);
  w.index_key_norm = norm(own("k_norm", "k_layernorm"), indexer.size);
}

FeedForwardWeights Reader::feed_forward() {
  const int hidden_size = config_.hidden_size;
  const auto dense = [&](const char* part) {
    return config_.experts ? weight(fmt::format("ffn_{}_shexp", part),
                                    fmt::format("mlp.shared_expert.{}_proj", part))
                           : weight(fmt::format("ffn_{}", part), fmt::format("mlp.{}_proj", part));
  };
  FeedForwardWeights w{
      .gate_up = weights_.gated_matrix(hidden_size, {dense("gate"), config_.intermediate_size},
                                       {dense("up"), config_.intermediate_size}),
      .down = weights_.matrix(config_.intermediate_size, {{dense("down"), hidden_size}})};
  weights_.shard_ffn(w.gate_up, w.down);
  if (!config_.experts) return w;
  const ExpertShape shape = *config_.experts;
  const Name gate = weight("ffn_gate_inp_shexp", "mlp.shared_expert_gate");
  w.shared_gate =
      weights_.stack({weights_.take(gate, shape_among(gate, {{1, hidden_size}, {hidden_size}}))});
  const Name experts{layer_.gguf, name("", "mlp.experts").safetensors};
  w.routed = {{.matrix = weights_.float_matrix(hidden_size,
                                               {{weight("ffn_gate_inp", "mlp.gate"), shape.count}}),
               .renormalise = config_.renormalise},
              read_experts(weights_, experts, shape)};
  return w;
}

}  // namespace tessera::qwen35

// With N for LayerNorm, and a bias after every matrix:
//
//   x = N(E[token] + P[position] + T[which text of a pair])
//   x = N(x + Wo attention(Wq x, Wk x, Wv x))
//   x = N(x + Wdown gelu(Wup x))
//   a reranker's score = Wout tanh(Wdense x[first token])
#include "models/bert/family.h"

#include <utility>

#include "models/layers/decoder.h"
#include "models/layers/encoder.h"
#include "models/pooling/task.h"
#include "models/step/step.h"
#include "weights/file.h"

namespace tessera {
namespace {

Name weight_of(const Name& module) { return within(module, "weight", "weight"); }
Name bias_of(const Name& module) { return within(module, "bias", "bias"); }

struct Reader {
  const Settings& settings;
  WeightSet& weights;
  int width = settings.size({"embedding_length", "hidden_size"});
  float eps = static_cast<float>(
      settings.positive({"attention.layer_norm_epsilon", "layer_norm_eps"}, 1e-12));

  // The first checkpoints call a norm's vectors gamma and beta.
  LayerNormWeight norm(const Name& module) const {
    const bool greek = weights.has(within(module, "gamma", "gamma"));
    return {weights.vector({{within(module, "weight", greek ? "gamma" : "weight"), width}}),
            weights.vector({{within(module, "bias", greek ? "beta" : "bias"), width}}), eps};
  }

  Linear linear(int inputs, const std::vector<Name>& stacked, int outputs) const {
    std::vector<Part> matrices, biases;
    for (const Name& module : stacked) {
      matrices.push_back({weight_of(module), outputs});
      biases.push_back({bias_of(module), outputs});
    }
    return {weights.resident(weights.matrix(inputs, matrices)), weights.vector(biases)};
  }
};

Encoder read_encoder(const Settings& settings, int width) {
  const Name heads{"attention.head_count", "num_attention_heads"};
  Encoder encoder{.heads = settings.size(heads), .post_norm = true};
  encoder.head_size = width / encoder.heads;
  if (width % encoder.heads != 0 || encoder.head_size % 2 != 0 ||
      encoder.head_size > padded_head_size(encoder.head_size))
    settings.reject(heads, fmt::format("cannot be {} for a width of {}", encoder.heads, width));
  const Name activation{"", "hidden_act"}, positions{"", "position_embedding_type"};
  if (const std::string name = settings.text(activation, "gelu");
      name == "gelu_new" || name == "gelu_pytorch_tanh")
    encoder.nonlinearity = Nonlinearity::kGeluTanh;
  else if (name != "gelu")
    settings.reject(activation, fmt::format("is {}, which is not supported", quote(name)));
  if (const std::string kind = settings.text(positions, "absolute"); kind != "absolute")
    settings.reject(positions, fmt::format("is {}, which is not supported", quote(kind)));
  if (const Name causal{"attention.causal", "is_decoder"}; settings.flag(causal, false))
    settings.reject(causal, "is true, which is not supported");
  return encoder;
}

// A model with a head has its encoder's tensors under a prefix.
std::string find_root(const WeightSet& weights) {
  for (const char* root : {"bert.", "roberta."})
    if (weights.has_any({"", root})) return root;
  return "";
}

class Bert final : public Family {
 public:
  Bert(const Settings& settings, WeightSet& weights) {
    const Reader read{settings, weights};
    encoder_ = read_encoder(settings, read.width);
    shape_.family = settings.architecture();
    shape_.hidden_size = shape_.branch_width = read.width;
    shape_.pooler = read_pooler(settings, weights, true);
    shape_.pooler.size = read.width;
    const int layers = settings.size({"block_count", "num_hidden_layers"});
    const int ffn_width = settings.size({"feed_forward_length", "intermediate_size"});

    const std::string root = find_root(weights);
    read_embeddings(read, root + "embeddings.");
    for (int index = 0; index < layers; ++index) {
      weights.begin_layer(index);
      read_layer(read,
                 {fmt::format("blk.{}", index), fmt::format("{}encoder.layer.{}", root, index)},
                 ffn_width);
    }
    weights.begin_layer(layers - 1);
    last_norm_ = read.norm(next_norm_);
    if (shape_.pooler.task == Task::kRank) read_classifier(read, root);
    encoder_.declare(shape_, layers, ffn_width);
    // The heads of other tasks.
    for (const std::string& head : {root + "pooler.", std::string("classifier."),
                                    std::string("cls."), std::string("lm_head.")})
      weights.skip_all({"cls.", head});
  }

  const ModelShape& shape() const override { return shape_; }

  Tensor embed(Step& s) const override {
    const Tensor x = s.embed(*words_);
    s.device().run(AddPositionsOp{x, s.batch(), address_of(positions_), address_of(types_),
                                  s.tokens(), separator_});
    return x;
  }

  Tensor layer(Step& s, int index, Tensor x) const override {
    encoder_layer(s, encoder_, layers_[index], x);
    if (index + 1 == shape_.layer_count())
      s.device().run(LayerNormOp{.x = x, .norm = last_norm_.on_device(), .in_place = true});
    return x;
  }

  Tensor logits(Step& /*s*/, Tensor /*x*/) const override { return {}; }

  Tensor pooled(Step& s, Tensor x) const override {
    if (shape_.pooler.task != Task::kRank) return x;
    const auto apply = [&](Tensor in, const Linear& w, Tensor out) {
      out.rows = in.rows;
      s.project(in, *w.weight, out);
      s.device().run(AddBiasOp{out, address_of(w.bias)});
      return out;
    };
    const Tensor hidden = s.soft_cap(apply(x, dense_, s.new_branch(x.cols)), 1);  // tanh
    return apply(hidden, classifier_, s.new_projection(shape_.pooler.size));
  }

 private:
  void read_embeddings(const Reader& read, const std::string& prefix) {
    const auto& [settings, weights, width, eps] = read;
    const Name words{"token_embd.weight", prefix + "word_embeddings.weight"};
    shape_.vocab = weights.rows_of(words);
    words_ = weights.resident(weights.token_matrix(width, {words, shape_.vocab}));

    // RoBERTa counts positions from after its padding token. GGUF has dropped the rows before.
    const Name positions{"position_embd.weight", prefix + "position_embeddings.weight"};
    const int first = shape_.family == "bert" ? 0 : settings.count({"", "pad_token_id"}, 1) + 1;
    const int rows = weights.rows_of(positions);
    if (first >= rows) settings.reject({"", "pad_token_id"}, "leaves the model no positions");
    const std::vector<float> table = weights.read_array(positions, {rows, width});
    positions_ = weights.learned({table.begin() + ptrdiff_t{first} * width, table.end()});
    shape_.context = pooled_context(settings, rows - first);

    const Name types{"token_types.weight", prefix + "token_type_embeddings.weight"};
    const std::vector<int64_t> stored = weights.shape_of(types);  // GGUF flattens a single row.
    const int count = stored.size() == 2 ? weights.rows_of(types) : 1;
    types_ = stored.size() == 2 ? weights.array(types, {count, width})
                                : weights.vector({{types, width}});
    if (count > 1 && shape_.pooler.task == Task::kRank)
      separator_ = find_token(settings, "[SEP]").value_or(-1);

    for (const char* buffer : {"position_ids", "token_type_ids"})
      weights.skip({"", prefix + buffer});
    next_norm_ = {"token_embd_norm", prefix + "LayerNorm"};
  }

  void read_layer(const Reader& read, const Name& prefix, int ffn_width) {
    const auto in = [&](const char* gguf, const char* safetensors) {
      return within(prefix, gguf, safetensors);
    };
    const int width = read.width;
    layers_.push_back(
        {.attention_norm =
             read.norm(std::exchange(next_norm_, in("layer_output_norm", "output.LayerNorm"))),
         .ffn_norm = read.norm(in("attn_output_norm", "attention.output.LayerNorm")),
         .qkv =
             read.linear(width,
                         {in("attn_q", "attention.self.query"), in("attn_k", "attention.self.key"),
                          in("attn_v", "attention.self.value")},
                         width),
         .out = read.linear(width, {in("attn_output", "attention.output.dense")}, width),
         .up = read.linear(width, {in("ffn_up", "intermediate.dense")}, ffn_width),
         .down = read.linear(ffn_width, {in("ffn_down", "output.dense")}, width)});
  }

  // BERT's first matrix is its pooler, and RoBERTa's is part of its classifier.
  void read_classifier(const Reader& read, const std::string& root) {
    const auto& [settings, weights, width, eps] = read;
    const bool roberta = weights.has_any({"", "classifier.dense."});
    const Name dense{"cls", roberta ? "classifier.dense" : root + "pooler.dense"};
    const Name out{"cls.output", roberta ? "classifier.out_proj" : "classifier"};
    if (!weights.has(weight_of(out)))
      refuse(settings.path(),
             "this model has no classifier, so it cannot rank: leave out --reranking");
    if (settings.format() == FileFormat::kGguf && !weights.has(weight_of(dense)))
      refuse(settings.path(),
             "the conversion to GGUF dropped this reranker's pooler (cls.weight), without which "
             "its scores are wrong: use the model's safetensors");
    dense_ = read.linear(width, {dense}, width);

    const bool flat = weights.shape_of(weight_of(out)).size() == 1;
    const int labels = flat ? 1 : weights.rows_of(weight_of(out));
    const std::vector<int> order = label_order(settings, labels);
    const HostMatrix matrix = flat ? weights.take(weight_of(out), {width})
                                   : weights.take(weight_of(out), {labels, width});
    std::vector<float> bias = weights.read_vector({bias_of(out), labels});
    if (order.front() != 0) std::swap(bias.front(), bias.back());
    classifier_ = {stack_rows(weights, matrix, order), weights.learned(std::move(bias))};
    shape_.pooler.size = labels;
  }

  ModelShape shape_;
  Encoder encoder_;
  const MatrixWeight* words_ = nullptr;
  const VectorWeight* positions_ = nullptr;
  const VectorWeight* types_ = nullptr;
  Token separator_ = -1;
  Name next_norm_;  // While reading: an EncoderLayer begins with the norm that ends the one before.
  std::vector<EncoderLayer> layers_;
  LayerNormWeight last_norm_;
  Linear dense_, classifier_;
};

}  // namespace

std::unique_ptr<Family> read_bert(const Settings& settings, WeightSet& weights) {
  return std::make_unique<Bert>(settings, weights);
}

}  // namespace tessera

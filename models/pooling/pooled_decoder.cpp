#include "models/pooling/pooled_decoder.h"

#include <algorithm>
#include <utility>

#include "models/pooling/task.h"
#include "models/step/step.h"
#include "weights/file.h"

namespace tessera {
namespace {

// A sequence classifier's matrix, or else the LM head's rows for "yes" and "no".
const MatrixWeight* read_classifier(const Settings& settings, WeightSet& weights, int width) {
  if (!settings.architecture().starts_with("qwen3") &&
      !settings.has({"tokenizer.chat_template.rerank", ""}))
    refuse(settings.path(), "this model has no prompt for reranking; Qwen3-Reranker does");
  const auto take = [&](const Name& name) {
    return weights.take(name, {weights.rows_of(name), width});
  };
  if (const Name own{"cls.output.weight", "score.weight"}; weights.has(own))
    return stack_rows(weights, take(own), label_order(settings, weights.rows_of(own)));
  const Name head{"output.weight", "lm_head.weight"};
  const Name embedding{"token_embd.weight", find_text_model(weights) + "embed_tokens.weight"};
  const HostMatrix table = take(weights.has(head) ? head : embedding);
  std::vector<int> rows;
  for (const char* answer : {"yes", "no"}) {
    rows.push_back(find_token(settings, answer).value_or(-1));
    if (rows.back() < 0 || rows.back() >= table.rows)
      refuse(settings.path(), "reranking needs the token \"{}\", which this model lacks", answer);
  }
  return stack_rows(weights, table, rows);
}

class PooledDecoder final : public Family {
 public:
  PooledDecoder(std::unique_ptr<Family> decoder, Pooler pooler, const Settings& settings,
                WeightSet& weights)
      : decoder_(std::move(decoder)), shape_(decoder_->shape()) {
    if (decoder_->output_norm().weight == nullptr)
      refuse(settings.path(), "a {} model cannot embed or rank", shape_.family);
    pooler.size = shape_.hidden_size;
    if (pooler.task == Task::kRank) {
      classifier_ = read_classifier(settings, weights, shape_.hidden_size);
      pooler.size = static_cast<int>(classifier_->parts.size());
    }
    weights.skip({"cls.output.weight", "score.weight"});
    shape_.pooler = pooler;
    shape_.context = pooled_context(settings, shape_.context);
  }

  const ModelShape& shape() const override { return shape_; }
  Tensor embed(Step& s) const override { return decoder_->embed(s); }

  // A mean is of normalised rows, so the last norm comes before the pooling.
  Tensor layer(Step& s, int index, Tensor x) const override {
    x = decoder_->layer(s, index, x);
    if (index + 1 < shape_.layer_count() || !s.output_is_needed()) return x;
    const Tensor normed{s.new_residual(x.cols).data, x.rows, x.cols};
    s.device().run(CopyColumnsOp{x, decoder_->output_norm().on_device(), normed});
    return normed;
  }

  Tensor logits(Step& /*s*/, Tensor /*x*/) const override { return {}; }

  Tensor pooled(Step& s, Tensor x) const override {
    return classifier_ != nullptr ? s.project(x, *classifier_) : x;
  }

 private:
  std::unique_ptr<Family> decoder_;
  ModelShape shape_;
  const MatrixWeight* classifier_ = nullptr;
};

}  // namespace

std::unique_ptr<Family> with_pooler(std::unique_ptr<Family> decoder, Pooler pooler,
                                    const Settings& settings, WeightSet& weights) {
  return std::make_unique<PooledDecoder>(std::move(decoder), pooler, settings, weights);
}

}  // namespace tessera

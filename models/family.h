// A family of models describes its weights, its state and one layer. The runner owns the rest.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "kernels/device/types.h"
#include "models/loading/settings.h"
#include "models/loading/weight_set.h"
#include "models/model_shape.h"

namespace tessera {

class Step;

// A model's embedding and LM head, which a drafter may borrow.
struct TokenTables {
  const MatrixWeight* embedding = nullptr;
  const MatrixWeight* output = nullptr;
  float embedding_scale = 1;
};

class Family {
 public:
  virtual ~Family() = default;

  virtual const ModelShape& shape() const = 0;

  // `x` is the residual stream, one row for each token.
  virtual Tensor embed(Step& s) const = 0;
  virtual Tensor layer(Step& s, int index, Tensor x) const = 0;
  virtual Tensor logits(Step& s, Tensor x) const = 0;

  // Of a model that embeds or ranks, in place of logits(): Pooler::size columns for each row of x.
  // Those are the prompts' first or last rows of the residual stream, or their means.
  virtual Tensor pooled(Step& /*s*/, Tensor x) const { return x; }

  // The RMSNorm before the LM head. Without a weight if more than that lies after the last layer.
  virtual NormWeight output_norm() const { return {}; }

  // Of a drafter that drafts blocks: the logits that some drafts are sampled from, now that the
  // tokens before them are known. `logits` are the rows of logits() from `first` on.
  virtual Tensor draft_logits(Step& /*s*/, Tensor logits, int /*first*/) const { return logits; }

  // Empty unless a drafter can read the residual stream between its layers.
  virtual TokenTables token_tables() const { return {}; }

  // This model's multi-token prediction head, as a model that drafts for it. Null if the files that
  // `weights` now reads hold none. It must not outlive this.
  virtual std::unique_ptr<Family> read_mtp_head(const Settings& /*settings*/,
                                                WeightSet& /*weights*/) const {
    return nullptr;
  }
};

// Reads the settings and asks `weights` for every tensor, or refuses the model by name.
std::unique_ptr<Family> read_family(const Settings& settings, WeightSet& weights);

std::unique_ptr<Family> read_gemma3(const Settings& settings, WeightSet& weights);
std::unique_ptr<Family> read_gemma4(const Settings& settings, WeightSet& weights);
std::unique_ptr<Family> read_glm4moe(const Settings& settings, WeightSet& weights);
std::unique_ptr<Family> read_glm4moe_lite(const Settings& settings, WeightSet& weights);
std::unique_ptr<Family> read_gpt_oss(const Settings& settings, WeightSet& weights);
std::unique_ptr<Family> read_granite(const Settings& settings, WeightSet& weights);
std::unique_ptr<Family> read_lfm2(const Settings& settings, WeightSet& weights);
std::unique_ptr<Family> read_llama(const Settings& settings, WeightSet& weights);
std::unique_ptr<Family> read_minimax_m2(const Settings& settings, WeightSet& weights);
std::unique_ptr<Family> read_mistral3(const Settings& settings, WeightSet& weights);
std::unique_ptr<Family> read_nemotron_h(const Settings& settings, WeightSet& weights);
std::unique_ptr<Family> read_phi3(const Settings& settings, WeightSet& weights);
std::unique_ptr<Family> read_qwen2(const Settings& settings, WeightSet& weights);
std::unique_ptr<Family> read_qwen3(const Settings& settings, WeightSet& weights);
std::unique_ptr<Family> read_qwen3moe(const Settings& settings, WeightSet& weights);
std::unique_ptr<Family> read_qwen3next(const Settings& settings, WeightSet& weights);
std::unique_ptr<Family> read_qwen35(const Settings& settings, WeightSet& weights);
std::unique_ptr<Family> read_qwen35moe(const Settings& settings, WeightSet& weights);
std::unique_ptr<Family> read_qwen4exp(const Settings& settings, WeightSet& weights);
std::unique_ptr<Family> read_deepseek4(const Settings& settings, WeightSet& weights);

// For the families' readers.

// Refuses a shape that attention cannot have, by the key of the size at fault.
void check_heads(const Settings& settings, const HeadShape& shape, const Name& kv_heads,
                 const Name& key_size, const Name& value_size);

// For a model whose layers all have the same heads. `size` is theirs if the settings give none;
// without it, the heads share the hidden size.
HeadShape read_heads(const Settings& settings, std::optional<int> size);

// GGUF's `stored` blocks include those of multi-token prediction, even if another file holds them.
int count_own_layers(const Settings& settings, const WeightSet& weights, int stored);

// Skips a multimodal model's vision tower, and gives the start of its text model's safetensors.
std::string find_text_model(WeightSet& weights);

// The LM head. Tied embeddings are loaded once, also from files that store them twice.
const MatrixWeight* read_output(const Settings& settings, WeightSet& weights,
                                const Name& embedding_name, const MatrixWeight& embedding,
                                bool tied_by_default);

}  // namespace tessera

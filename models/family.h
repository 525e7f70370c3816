// A family of models describes its weights, its state and one layer. The runner owns the rest.
#pragma once

#include <memory>
#include <string>

#include "kernels/ops.h"
#include "models/settings.h"
#include "models/weight_set.h"

namespace tessera {

class Step;

struct ModelShape {
  std::string family;
  int vocab = 0;
  int context = 0;
  int layers = 0;
  HeadShape heads;  // Its state: every layer appends a key and a value for each KV head.

  // The most columns that each kind of value in a Step has.
  int residual_width = 0;
  int projection_width = 0;
  int operand_width = 0;
};

class Family {
 public:
  virtual ~Family() = default;

  virtual const ModelShape& shape() const = 0;

  // `x` is the residual stream, one row for each token.
  virtual Tensor embed(Step& s) const = 0;
  virtual Tensor layer(Step& s, int index, Tensor x) const = 0;
  virtual Tensor logits(Step& s, Tensor x) const = 0;
};

// Reads the settings and asks `weights` for every tensor, or refuses the model by name.
std::unique_ptr<Family> read_family(const ModelFiles& files, WeightSet& weights);

std::unique_ptr<Family> read_llama(const Settings& settings, WeightSet& weights);
std::unique_ptr<Family> read_qwen2(const Settings& settings, WeightSet& weights);
std::unique_ptr<Family> read_qwen3(const Settings& settings, WeightSet& weights);

}  // namespace tessera

#include "models/qwen4exp/ngrams.h"

#include <fmt/format.h>

namespace tessera::qwen35 {
namespace {

struct NgramHash {
  Token boundary = 0;
  size_t heads_each = 0;
  std::vector<int64_t> multipliers;  // For each token, from the newest.
  std::vector<int64_t> offsets, sizes;

  void operator()(std::span<const Token> recent, std::span<int64_t> rows) const {
    const auto term = [&](Token token, size_t back) {
      return static_cast<uint64_t>(token) * static_cast<uint64_t>(multipliers[back]);
    };
    uint64_t hash = term(recent[0], 0);
    bool ended = false;
    for (size_t back = 1, head = 0; back < multipliers.size(); ++back) {
      ended = ended || recent[back] == kBeforeStart || recent[back] == boundary;
      hash ^= term(ended ? boundary : recent[back], back);
      for (; head < back * heads_each; ++head)
        rows[head] = offsets[head] + static_cast<int64_t>(hash % sizes[head]);
    }
  }
};

class TableReader {
 public:
  TableReader(const Settings& settings, const Reader& reader, WeightSet& weights)
      : settings_(settings), reader_(reader), weights_(weights) {}

  const HostTable* read(const NgramConfig& config) {
    const Name sizes{"head_vocab_sizes", "ngram_heads_vocab_sizes"};
    NgramHash hash{config.boundary, static_cast<size_t>(config.heads_each),
                   integers({"layer_multipliers", "layer_multipliers"}, config.longest),
                   integers({"head_offsets", "ngram_heads_offsets"}, config.heads()),
                   integers(sizes, config.heads())};
    const std::vector<Name> parts = find_parts();
    const bool by_head = !weights_.has(whole()) && settings_.format() == FileFormat::kGguf;
    int64_t rows = 0;
    for (size_t i = 0; i < parts.size(); ++i) {
      if (by_head && i < hash.offsets.size()) hash.offsets[i] = rows;
      rows += weights_.rows_of(parts[i]);
    }
    for (int head = 0; head < config.heads(); ++head) {
      const int64_t first = hash.offsets[head];
      if (first < 0 || hash.sizes[head] <= 0 || hash.sizes[head] > rows - first)
        settings_.reject(
            {"ple." + sizes.gguf, sizes.safetensors},
            fmt::format("does not keep head {} within the table's {} rows", head, rows));
    }
    return weights_.host_table(parts, config.head_size,
                               {config.heads(), config.longest, std::move(hash)});
  }

 private:
  std::string own(const std::string& name) const {
    return reader_.name("", "ple.ple_embedding." + name).safetensors;
  }
  Name whole() const { return {"per_layer_token_embd.weight", own("ngram_embedding.weight")}; }

  // The hash's constants: settings in GGUF, and tensors in safetensors. They are too wide for
  // floats.
  std::vector<int64_t> integers(const Name& name, int count) {
    if (settings_.format() != FileFormat::kGguf)
      return weights_.read_integers({{"", own(name.safetensors)}, count});
    const Name key{"ple." + name.gguf, ""};
    std::vector<int64_t> values = settings_.integers(key);
    if (std::ssize(values) != count)
      settings_.reject(key, fmt::format("has {} entries, not {}", values.size(), count));
    return values;
  }

  std::vector<Name> find_parts() const {
    const auto part = [&](size_t index) {
      return Name{fmt::format("ple_ngram_embd.{}.weight", index),
                  own(fmt::format("ngram_embedding.shard_{}.weight", index))};
    };
    std::vector<Name> parts;
    while (!weights_.has(whole()) && weights_.has(part(parts.size())))
      parts.push_back(part(parts.size()));
    return parts.empty() ? std::vector{whole()} : parts;
  }

  const Settings& settings_;
  const Reader& reader_;
  WeightSet& weights_;
};

}  // namespace

const HostTable* read_ngram_table(const Settings& settings, const NgramConfig& config,
                                  const Reader& reader, WeightSet& weights) {
  return TableReader(settings, reader, weights).read(config);
}

}  // namespace tessera::qwen35

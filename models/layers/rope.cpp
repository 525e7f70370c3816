#include "models/layers/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "weights/file.h"

namespace tessera {
namespace {

constexpr double kTwoPi = 2 * std::numbers::pi;
constexpr double kLongestContext = 1 << 28;

// A `share` of 0 or less keeps the frequency, and 1 or more divides it by the whole factor.
void slow_down(double& frequency, double factor, double share) {
  frequency = std::lerp(frequency, frequency / factor, std::clamp(share, 0.0, 1.0));
}

std::string section_of(const Settings& settings, RopeLayers layers) {
  // transformers 5 renamed the section, and still prefers the old name if both are there.
  if (layers == RopeLayers::kAll)
    return settings.has({"", "rope_scaling"}) ? "rope_scaling" : "rope_parameters";
  const Name section{"", layers == RopeLayers::kSliding ? "rope_parameters.sliding_attention"
                                                        : "rope_parameters.full_attention"};
  if (settings.format() != FileFormat::kGguf && !settings.has(section))
    settings.reject(section, "is missing");
  return section.safetensors;
}

// Every scheme divides some frequencies by a factor, leaves others alone, and blends in between.
class RopeReader {
 public:
  RopeReader(const Settings& settings, int head_size, RopeLayers layers)
      : settings_(settings),
        flags_(settings.rope_flags()),
        section_(section_of(settings, layers)),
        suffix_(layers == RopeLayers::kSliding ? "_swa" : ""),
        head_size_(head_size),
        context_(settings.size({"context_length", "max_position_embeddings"})) {
    if (layers != RopeLayers::kAll) refuse_rope_flags(settings);
    if (const Name nested = key("", "full_attention"); settings.has(nested))
      settings.reject(nested, "sets RoPE for one kind of layer, which is not supported");
    // The last one wins. Users add rope_scaling to files that keep the base in rope_parameters.
    for (const Name& base : {Name{"rope.freq_base" + suffix_, "rope_theta"},
                             Name{"", "rope_parameters.rope_theta"}, key("", "rope_theta")})
      base_ = settings.positive(base, base_);
    for (int pair = 0; pair < head_size / 2; ++pair)
      frequencies_.push_back(std::pow(base_, -2.0 * pair / head_size));
  }

  Rope read(bool whole_heads = true) {
    const bool gguf = settings_.format() == FileFormat::kGguf;
    const std::string type = flagged_type(settings_.text(type_key(), gguf ? "linear" : "default"));
    if (whole_heads && (type != "proportional" || gguf)) require_whole_heads();
    if (type == "linear") {
      scale_linearly();
    } else if (type == "proportional" && !gguf) {
      stop_slow_pairs();
      scale_linearly();
    } else if (type == "llama3" && !gguf) {
      scale_as_llama3();
    } else if (type == "yarn") {
      scale_as_yarn();
    } else if (flags_.type == "none") {
      context_ = std::min(context_, original_context());
    } else if (type != "default" && type != "none") {
      settings_.reject(type_key(), fmt::format("is {}, which is not supported", quote(type)));
    }
    gain_ *= settings_.positive(key("attn_factor", ""), 1);
    return {{frequencies_.begin(), frequencies_.end()}, static_cast<float>(gain_), context_};
  }

  Rope read_long(WeightSet& weights) {
    const std::string type = settings_.text(type_key(), "");
    const Name long_table{"rope_factors_long.weight", ""};
    const Name short_table{"rope_factors_short.weight", ""};
    if (type != "longrope" && type != "su" && !weights.has(long_table)) return read(false);
    const bool is_short = flags_.type == "none";
    if (!is_short) refuse_rope_flags(settings_);
    const int original =
        settings_.size({"", "original_max_position_embeddings"}, original_context());

    const Name list = key("", is_short ? "short_factor" : "long_factor");
    std::vector<double> divisors;
    if (settings_.format() == FileFormat::kGguf) {
      const std::vector<float> table =
          weights.read_vector({is_short ? short_table : long_table, head_size_ / 2});
      divisors.assign(table.begin(), table.end());
      weights.skip(is_short ? long_table : short_table);
    } else {
      divisors = settings_.positives(list);
      const double factor = scaling_factor(static_cast<double>(context_) / original);
      gain_ = std::sqrt(1 + std::log(std::max(factor, 1.0)) / std::log(std::max(original, 2)));
    }
    if (divisors.size() != frequencies_.size())
      settings_.reject(list, fmt::format("must hold {} numbers", frequencies_.size()));
    for (size_t pair = 0; pair < divisors.size(); ++pair) frequencies_[pair] /= divisors[pair];
    gain_ = settings_.positive(key("attn_factor", "attention_factor"), gain_);
    return {{frequencies_.begin(), frequencies_.end()},
            static_cast<float>(gain_),
            is_short ? std::min(context_, original) : context_};
  }

 private:
  Name type_key() const {
    return key("type", settings_.has(key("", "rope_type")) ? "rope_type" : "type");
  }

  Name key(const std::string& gguf, const std::string& config) const {
    return {gguf.empty() ? "" : "rope.scaling." + gguf + suffix_,
            config.empty() ? "" : section_ + "." + config};
  }

  // As in llama.cpp, a factor alone scales linearly unless the model names another way.
  std::string flagged_type(const std::string& own) const {
    if (!flags_.any()) return own;
    if (own == "llama3" || own == "proportional") refuse_rope_flags(settings_);
    const bool plain = own == "default" || own == "none";
    std::string type = !flags_.type.empty() ? flags_.type : plain ? "linear" : own;
    if (flags_.original_context > 0 && type == "linear")
      refuse(settings_.path(), "--yarn-orig-ctx needs --rope-scaling yarn");
    if (type != "none" && flags_.factor == 0 && !settings_.has(key("factor", "factor")))
      refuse(settings_.path(), "the model has no factor for RoPE's scaling, so give --rope-scale");
    return type;
  }

  double scaling_factor(double otherwise) const {
    return flags_.factor > 0 ? flags_.factor
                             : settings_.positive(key("factor", "factor"), otherwise);
  }

  void extend_context(double factor) {
    const double scaled = std::min(original_context() * factor, kLongestContext);
    context_ = std::max(context_, static_cast<int>(scaled));
  }

  int original_context() const {
    if (flags_.original_context > 0) return flags_.original_context;
    return settings_.size(key("original_context_length", "original_max_position_embeddings"),
                          context_);
  }

  void require_whole_heads() const {
    const char* complaint = "rotates part of each head, which is not supported";
    const Name rotated{"rope.dimension_count" + suffix_, ""};
    if (settings_.size(rotated, head_size_) != head_size_) settings_.reject(rotated, complaint);
    for (const Name& share : {Name{"", "partial_rotary_factor"}, key("", "partial_rotary_factor")})
      if (settings_.positive(share, 1) != 1) settings_.reject(share, complaint);
  }

  void scale_linearly() {
    const double factor = scaling_factor(settings_.positive({"rope.scale_linear", ""}, 1));
    for (double& frequency : frequencies_) frequency /= factor;
    if (flags_.factor > 0) extend_context(factor);
  }

  void stop_slow_pairs() {
    const double share = std::min(settings_.positive(key("", "partial_rotary_factor"), 1), 1.0);
    std::fill(frequencies_.begin() + static_cast<int>(share * head_size_ / 2), frequencies_.end(),
              0);
  }

  // Scales each pair by how many rotations it makes within the original context.
  void scale_as_llama3() {
    const double factor = settings_.positive(key("", "factor"));
    const double few = settings_.positive(key("", "low_freq_factor"));
    const double many = settings_.positive(key("", "high_freq_factor"));
    if (many < few) settings_.reject(key("", "high_freq_factor"), "is below low_freq_factor");
    for (double& frequency : frequencies_) {
      const double rotations = original_context() * frequency / kTwoPi;
      slow_down(frequency, factor, rotations <= few ? 1 : (many - rotations) / (many - few));
    }
  }

  // A ramp over the pairs, and a gain that sharpens attention.
  void scale_as_yarn() {
    const double original = original_context();
    const double factor = scaling_factor(context_ / original);
    const std::vector<float> slowed = yarn_frequencies(
        head_size_, base_,
        {factor, original, settings_.positive(key("yarn_beta_fast", "beta_fast"), 32),
         settings_.positive(key("yarn_beta_slow", "beta_slow"), 1),
         // GGUF has no key for it, and gpt-oss was trained without.
         settings_.flag(key("", "truncate"), settings_.architecture() != "gpt-oss")});
    frequencies_.assign(slowed.begin(), slowed.end());

    // GGUF's yarn_attn_factor and yarn_ext_factor are ignored, as in llama.cpp: the converter fills
    // them from settings that transformers ignores.
    gain_ = settings_.positive(key("", "attention_factor"), yarn_gain(factor));
    // Model cards tell users to add the scaling, and to leave the stated context as it is.
    extend_context(factor);
  }

  double yarn_gain(double factor) const {
    const auto gain = [&](double weight) {
      return 1 + 0.1 * weight * std::log(std::max(factor, 1.0));
    };
    if (const Name weight = key("yarn_log_multiplier", ""); settings_.has(weight))
      return gain(1) / gain(settings_.positive(weight));
    const Name above = key("", "mscale");
    const Name below = key("", "mscale_all_dim");
    if (!settings_.has(above) || !settings_.has(below)) return gain(1);
    return gain(settings_.positive(above)) / gain(settings_.positive(below));
  }

  const Settings& settings_;
  const RopeFlags& flags_;
  std::string section_;
  std::string suffix_;  // Of GGUF's keys.
  int head_size_;
  int context_;
  double base_ = 10000;
  double gain_ = 1;
  std::vector<double> frequencies_;
};

int rotated_columns(const Settings& settings, int head_size, double share) {
  Name key{"rope.dimension_count", "partial_rotary_factor"};
  for (const char* section : {"rope_parameters", "rope_scaling"})
    if (const Name own{"", fmt::format("{}.partial_rotary_factor", section)}; settings.has(own))
      key = own;
  const double columns = settings.format() == FileFormat::kGguf
                             ? settings.positive(key, share * head_size)
                             : std::floor(settings.positive(key, share) * head_size);
  if (columns < 2 || columns > head_size || std::fmod(columns, 2) != 0)
    settings.reject(key, fmt::format("would turn {} of a head's {} columns", columns, head_size));
  return static_cast<int>(columns);
}

}  // namespace

std::vector<float> yarn_frequencies(int size, double base, const Yarn& yarn) {
  const auto pair_that_rotates = [&](double times) {
    return size * std::log(yarn.original_context / (times * kTwoPi)) / (2 * std::log(base));
  };
  double first = pair_that_rotates(yarn.beta_fast);
  double last = pair_that_rotates(yarn.beta_slow);
  first = std::max(yarn.truncate ? std::floor(first) : first, 0.0);
  last = std::min(yarn.truncate ? std::ceil(last) : last, size - 1.0);
  std::vector<float> frequencies(size / 2);
  for (int pair = 0; pair < size / 2; ++pair) {
    double frequency = std::pow(base, -2.0 * pair / size);
    slow_down(frequency, yarn.factor, (pair - first) / std::max(last - first, 1e-3));
    frequencies[pair] = static_cast<float>(frequency);
  }
  return frequencies;
}

RopeSections read_rope_sections(const Settings& settings, RopeSections otherwise) {
  const Name key{"rope.dimension_sections",
                 section_of(settings, RopeLayers::kAll) + ".mrope_section"};
  if (!settings.has(key)) return otherwise;
  const std::vector<int> pairs = settings.counts(key);
  if (pairs.size() < 3) settings.reject(key, "must count the pairs of time, rows and columns");
  return {pairs[1], pairs[2]};
}

void refuse_rope_flags(const Settings& settings) {
  if (settings.rope_flags().any())
    refuse(settings.path(),
           "this model scales RoPE in its own way, so leave out --rope-scaling, --rope-scale and "
           "--yarn-orig-ctx");
}

Rope read_rope(const Settings& settings, WeightSet& weights, int head_size, RopeLayers layers) {
  Rope rope = RopeReader(settings, head_size, layers).read();
  const Name table{"rope_freqs.weight", ""};
  const bool required = layers == RopeLayers::kGlobal && settings.format() == FileFormat::kGguf;
  if (required || (layers == RopeLayers::kAll && weights.has(table))) {
    refuse_rope_flags(settings);
    const std::vector<float> divisors = weights.read_vector({table, head_size / 2});
    for (size_t pair = 0; pair < divisors.size(); ++pair) rope.frequencies[pair] /= divisors[pair];
  }
  return rope;
}

Rope read_partial_rope(const Settings& settings, int head_size, double share) {
  return RopeReader(settings, rotated_columns(settings, head_size, share), RopeLayers::kAll)
      .read(false);
}

Rope read_long_rope(const Settings& settings, WeightSet& weights, int head_size) {
  return RopeReader(settings, rotated_columns(settings, head_size, 1), RopeLayers::kAll)
      .read_long(weights);
}

}  // namespace tessera

// A model's settings, from GGUF metadata or config.json, each checked as it is read.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "models/layers/rope_flags.h"
#include "models/pooler.h"
#include "weights/model_files.h"

namespace tessera {

// What each format calls a setting or a tensor. Empty where a format does not have it.
struct Name {
  std::string gguf;
  std::string safetensors;

  const std::string& in(FileFormat format) const {
    return format == FileFormat::kGguf ? gguf : safetensors;
  }
};

// GGUF keys are given without the architecture's prefix. In config.json a dot enters an object,
// null counts as absent, and a multimodal model's text_config, or a drafter's like sections, come
// before the top level. A getter
// without `otherwise` refuses a model that lacks the key.
class Settings {
 public:
  explicit Settings(const ModelFiles& files, RopeFlags rope_flags = {},
                    PoolerFlags pooler_flags = {});

  const ModelFiles& files() const { return files_; }
  const std::filesystem::path& path() const { return files_.path(); }
  FileFormat format() const { return files_.format(); }
  const std::string& architecture() const { return architecture_; }
  const RopeFlags& rope_flags() const { return rope_flags_; }
  PoolerFlags pooler_flags() const { return pooler_flags_; }

  // The same settings, but a list gives that layer's entry, and per_layer_config has the last word.
  Settings of_layer(int layer) const;
  // The same, with a JSON object of values for the keys that config.json lacks.
  Settings with_defaults(std::string_view object) const;

  bool has(const Name& key) const { return find(key) != nullptr; }
  int size(const Name& key, std::optional<int> otherwise = {}) const;            // Above zero.
  int count(const Name& key, int otherwise) const;                               // Zero or more.
  double positive(const Name& key, std::optional<double> otherwise = {}) const;  // Finite.
  bool flag(const Name& key, bool otherwise) const;
  std::string text(const Name& key, const std::string& otherwise) const;
  std::vector<std::string> texts(const Name& key) const;
  std::vector<int> counts(const Name& key) const;        // A list, of zero or more each.
  std::vector<double> positives(const Name& key) const;  // A list.
  std::vector<int64_t> integers(const Name& key) const;  // Of up to 63 bits. A flag is 0 or 1.

  // Throws "PATH: KEY complaint".
  [[noreturn]] void reject(const Name& key, std::string_view complaint) const;

 private:
  std::string spelling(const Name& key) const;
  const nlohmann::json* find(const Name& key) const;
  const nlohmann::json& require(const Name& key) const;
  int integer(const Name& key, int least) const;

  const ModelFiles& files_;
  RopeFlags rope_flags_;
  PoolerFlags pooler_flags_;
  std::string architecture_;
  std::vector<const nlohmann::json*> scopes_;  // Where a key is looked for, in order.
  std::shared_ptr<const nlohmann::json> defaults_;
  std::optional<size_t> layer_;
};

}  // namespace tessera

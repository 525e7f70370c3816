#include "models/loading/settings.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "weights/file.h"

namespace tessera {
namespace {

using nlohmann::json;

constexpr int kLargestSize = 1 << 28;  // Leaves headroom to add and round sizes in an int.

const json* member(const json& object, std::string_view key) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

const json* nested_member(const json& object, std::string_view path) {
  const size_t dot = path.find('.');
  const json* first = member(object, path.substr(0, dot));
  if (first == nullptr || dot == std::string_view::npos) return first;
  return nested_member(*first, path.substr(dot + 1));
}

// Such a file has the architecture, shapes and types of a plain one, but its weights are right only
// for activations that have been through a Hadamard transform.
void refuse_rotated_weights(const ModelFiles& files) {
  for (const auto& entry : files.metadata().items())
    if (entry.key().starts_with("prism.hadamard"))
      refuse(files.path(), "{} declares Hadamard-rotated weights, which are not supported",
             quote(entry.key()));
}

}  // namespace

Settings::Settings(const ModelFiles& files, RopeFlags rope_flags, PoolerFlags pooler_flags)
    : files_(files), rope_flags_(std::move(rope_flags)), pooler_flags_(pooler_flags) {
  const Name key{"general.architecture", "model_type"};
  const json* name = member(files.metadata(), key.in(format()));
  if (name == nullptr) name = member(files.metadata(), "speculators_model_type");
  if (name == nullptr || !name->is_string())
    refuse(files.path(), "{} does not name an architecture", key.in(format()));
  architecture_ = name->get<std::string>();
  refuse_rotated_weights(files);
  for (const char* section : {"dflash_config", "transformer_layer_config", "text_config"})
    if (const json* inner = member(files.metadata(), section)) scopes_.push_back(inner);
  scopes_.push_back(&files.metadata());
}

Settings Settings::of_layer(int layer) const {
  Settings settings = *this;
  settings.layer_ = layer;
  if (const json* overrides = find({"", "per_layer_config"}))
    for (const auto& entry : overrides->items())  // Its keys are padded with zeros.
      if (std::strtol(entry.key().c_str(), nullptr, 10) == layer)
        settings.scopes_.insert(settings.scopes_.begin(), &entry.value());
  return settings;
}

Settings Settings::with_defaults(std::string_view object) const {
  Settings settings = *this;
  settings.defaults_ = std::make_shared<const json>(json::parse(object));
  settings.scopes_.push_back(settings.defaults_.get());
  return settings;
}

std::string Settings::spelling(const Name& key) const {
  if (format() != FileFormat::kGguf) return key.safetensors;
  return key.gguf.starts_with("tokenizer.") ? key.gguf : architecture_ + "." + key.gguf;
}

const json* Settings::find(const Name& key) const {
  if (key.in(format()).empty()) return nullptr;
  const std::string name = spelling(key);
  if (format() == FileFormat::kGguf) return member(files_.metadata(), name);
  for (const json* scope : scopes_)
    if (const json* value = nested_member(*scope, name)) return value;
  return nullptr;
}

// GGUF may give a number once for each layer.
const json& Settings::require(const Name& key) const {
  const json* value = find(key);
  if (value == nullptr) reject(key, "is missing");
  if (layer_ && value->is_array()) {
    if (*layer_ >= value->size()) reject(key, fmt::format("has no entry for layer {}", *layer_));
    return (*value)[*layer_];
  }
  if (!value->is_array() || value->empty() || !value->front().is_number()) return *value;
  for (const json& layer : *value)
    if (layer != value->front()) reject(key, "differs between layers, which is not supported");
  return value->front();
}

int Settings::integer(const Name& key, int least) const {
  const json& value = require(key);
  const double number = value.is_number() ? value.get<double>() : -1;
  if (number < least || number > kLargestSize || number != std::floor(number))
    reject(key, fmt::format("must be a whole number from {} to {}", least, kLargestSize));
  return static_cast<int>(number);
}

int Settings::size(const Name& key, std::optional<int> otherwise) const {
  return otherwise && !has(key) ? *otherwise : integer(key, 1);
}

int Settings::count(const Name& key, int otherwise) const {
  return has(key) ? integer(key, 0) : otherwise;
}

double Settings::positive(const Name& key, std::optional<double> otherwise) const {
  if (otherwise && !has(key)) return *otherwise;
  const json& value = require(key);
  const double number = value.is_number() ? value.get<double>() : 0;
  if (std::isnan(number) || number <= 0 || number > std::numeric_limits<float>::max())
    reject(key, "must be a positive number");
  return number;
}

bool Settings::flag(const Name& key, bool otherwise) const {
  if (!has(key)) return otherwise;
  if (!require(key).is_boolean()) reject(key, "must be true or false");
  return require(key).get<bool>();
}

std::string Settings::text(const Name& key, const std::string& otherwise) const {
  if (!has(key)) return otherwise;
  if (!require(key).is_string()) reject(key, "must be a string");
  return require(key).get<std::string>();
}

std::vector<std::string> Settings::texts(const Name& key) const {
  const json& value = require(key);
  if (!value.is_array() || !std::ranges::all_of(value, &json::is_string))
    reject(key, "must be a list of strings");
  return value.get<std::vector<std::string>>();
}

std::vector<int> Settings::counts(const Name& key) const {
  const json* list = find(key);
  if (list == nullptr) reject(key, "is missing");
  const auto is_count = [](const json& value) {
    return value.is_number_integer() && value >= 0 && value <= kLargestSize;
  };
  if (!list->is_array() || !std::ranges::all_of(*list, is_count))
    reject(key, fmt::format("must be a list of whole numbers from 0 to {}", kLargestSize));
  return list->get<std::vector<int>>();
}

std::vector<double> Settings::positives(const Name& key) const {
  const json* list = find(key);
  if (list == nullptr) reject(key, "is missing");
  const auto is_positive = [](const json& value) { return value.is_number() && value > 0; };
  if (!list->is_array() || !std::ranges::all_of(*list, is_positive))
    reject(key, "must be a list of positive numbers");
  return list->get<std::vector<double>>();
}

std::vector<int64_t> Settings::integers(const Name& key) const {
  const json* list = find(key);
  if (list == nullptr) reject(key, "is missing");
  std::vector<int64_t> values;
  for (const json& value : *list)
    values.push_back(value.is_boolean()          ? int64_t{value.get<bool>()}
                     : value.is_number_integer() ? value.get<int64_t>()
                                                 : -1);
  if (!list->is_array() || std::ranges::any_of(values, [](int64_t value) { return value < 0; }))
    reject(key, "must be a list of whole numbers from 0 to 2^63 - 1");
  return values;
}

void Settings::reject(const Name& key, std::string_view complaint) const {
  refuse(format() == FileFormat::kGguf ? files_.path() : files_.path() / "config.json", "{} {}",
         spelling(key), complaint);
}

}  // namespace tessera

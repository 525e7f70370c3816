#include "models/pooling/task.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "weights/file.h"

namespace tessera {
namespace {

using nlohmann::json;

std::string text_of(const json& object, const char* key) {
  return object.contains(key) && object[key].is_string() ? object[key].get<std::string>() : "";
}

// Earlier releases of sentence-transformers have a flag for each mode.
Pooling read_pooling_module(const ModelFiles& files, const std::filesystem::path& file) {
  if (file.is_absolute() || std::ranges::count(file, "..") > 0)
    refuse(files.path(), "modules.json names {}, outside the folder", quote(file.string()));
  const json config = files.side_json(file.string());
  if (config.is_null())
    refuse(files.path(), "{} is missing: download it, or pass --pooling", quote(file.string()));
  constexpr std::string_view kFlag = "pooling_mode_";
  std::string mode = text_of(config, "pooling_mode");
  for (const auto& [key, value] : config.items())
    if (key.starts_with(kFlag) && value == true)
      mode += (mode.empty() ? "" : " and ") + key.substr(kFlag.size());
  if (mode == "mean" || mode == "mean_tokens") return Pooling::kMean;
  if (mode == "cls" || mode == "cls_token") return Pooling::kFirst;
  if (mode == "lasttoken") return Pooling::kLast;
  refuse(files.path() / file, "the pooling {} is not supported; tessera has mean, cls and last",
         quote(mode));
}

PoolerFlags declared_in_folder(const Settings& settings) {
  const ModelFiles& files = settings.files();
  PoolerFlags declared;
  if (const Name classes{"", "architectures"}; settings.has(classes))
    for (const std::string& name : settings.texts(classes))
      if (name.ends_with("ForSequenceClassification")) declared.task = Task::kRank;
  const json modules = json::parse(files.side_text("modules.json").value_or("[]"), nullptr, false);
  if (!modules.is_array()) refuse(files.path() / "modules.json", "this is not a list in JSON");
  for (const json& module : modules) {
    const std::string type = text_of(module, "type");
    if (type.ends_with(".Pooling")) {
      const std::filesystem::path folder = text_of(module, "path");
      declared = {Task::kEmbed, settings.pooler_flags().pooling};
      if (!declared.pooling) declared.pooling = read_pooling_module(files, folder / "config.json");
    } else if (type.ends_with(".LogitScore")) {
      declared.task = Task::kRank;
    } else if (!type.ends_with(".Transformer") && !type.ends_with(".Normalize")) {
      refuse(files.path() / "modules.json", "the module {} is not supported", quote(type));
    }
  }
  return declared;
}

PoolerFlags declared_in_gguf(const Settings& settings, const WeightSet& weights) {
  if (weights.has_any({"cls.", ""})) return {Task::kRank};
  switch (const Name key{"pooling_type", ""}; settings.count(key, 0)) {
    case 0: return {};
    case 1: return {Task::kEmbed, Pooling::kMean};
    case 2: return {Task::kEmbed, Pooling::kFirst};
    case 3: return {Task::kEmbed, Pooling::kLast};
    case 4: return {Task::kRank};
    default: settings.reject(key, "is not mean, cls, last or rank");
  }
}

}  // namespace

Pooler read_pooler(const Settings& settings, const WeightSet& weights, bool bidirectional) {
  const PoolerFlags asked = settings.pooler_flags();
  const PoolerFlags declared = settings.format() == FileFormat::kGguf
                                   ? declared_in_gguf(settings, weights)
                                   : declared_in_folder(settings);
  Task task =
      asked.task.value_or(declared.task.value_or(bidirectional ? Task::kEmbed : Task::kGenerate));
  // As in llama-server, --embedding alone leaves a reranker a reranker.
  if (declared.task == Task::kRank && !asked.pooling) task = Task::kRank;
  if (task == Task::kRank)
    return {task, bidirectional ? Pooling::kFirst : Pooling::kLast, 0, bidirectional};
  const Pooling usual = declared.pooling.value_or(bidirectional ? Pooling::kMean : Pooling::kLast);
  return {task, asked.pooling.value_or(usual), 0, bidirectional};
}

int pooled_context(const Settings& settings, int context) {
  json config = settings.files().side_json("sentence_bert_config.json");
  if (config.is_null()) return context;
  // Later releases of sentence-transformers save it with the tokenizer.
  json limit = config["max_seq_length"];
  if (!limit.is_null() && !limit.is_number())
    refuse(settings.path() / "sentence_bert_config.json", "max_seq_length must be a number");
  if (limit.is_null())
    limit = settings.files().side_json("tokenizer_config.json")["model_max_length"];
  return limit.is_number() && limit >= 1 && limit < context ? limit.get<int>() : context;
}

std::optional<Token> find_token(const Settings& settings, std::string_view spelling) {
  const json& metadata = settings.files().metadata();
  if (const auto tokens = metadata.find("tokenizer.ggml.tokens"); tokens != metadata.end()) {
    const auto found = std::ranges::find(*tokens, json(spelling));
    if (found != tokens->end()) return static_cast<Token>(found - tokens->begin());
  }
  const json tokenizer = settings.files().side_json("tokenizer.json");
  const json::json_pointer place = "/model/vocab"_json_pointer / std::string(spelling);
  if (!tokenizer.contains(place) || !tokenizer[place].is_number_unsigned()) return std::nullopt;
  return tokenizer[place].get<Token>();
}

std::vector<int> label_order(const Settings& settings, int labels) {
  if (labels > 2)
    refuse(settings.path(), "this classifier has {} labels, and a reranker has one or two", labels);
  if (labels == 1) return {0};
  const Name names{"classifier.output_labels", ""};
  const bool yes_first =
      settings.has(names) && settings.texts(names) == std::vector<std::string>{"yes", "no"};
  return yes_first ? std::vector{0, 1} : std::vector{1, 0};
}

const MatrixWeight* stack_rows(WeightSet& weights, HostMatrix table, const std::vector<int>& rows) {
  std::vector<HostMatrix> parts;
  parts.reserve(rows.size());
  for (const int row : rows) parts.push_back(some_rows(table, row, 1));
  return weights.resident(weights.precise_stack(std::move(parts)));
}

}  // namespace tessera

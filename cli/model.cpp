#include "cli/model.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "kernels/device/gpu_backend.h"
#include "runtime/placement/plan.h"
#include "text/streaming.h"
#include "weights/file.h"

namespace tessera::cli {
namespace {

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text;
}

std::string default_device() {
  const gpu::Census census = gpu::census();
  if (census.count == 0 && !gpu::backend_name().empty())
    throw std::runtime_error(fmt::format(
        "no GPU was found ({}); to run on the CPU, pass --device cpu", census.why_none));
  return device_names().front();
}

Vocabulary read_vocabulary(const ModelFiles& files) {
  if (files.format() == FileFormat::kGguf) return vocabulary_from_gguf(files.metadata());
  const nlohmann::json tokenizer = files.side_json("tokenizer.json");
  if (tokenizer.is_null()) refuse(files.path(), "there is no tokenizer.json");
  return vocabulary_from_hugging_face(tokenizer, files.side_json("tokenizer_config.json"),
                                      files.side_json("generation_config.json"), files.metadata());
}

}  // namespace

ModelFiles ModelSource::open(const RopeFlags& rope) const {
  if (hub.name.empty()) return ModelFiles(path);
  return ModelFiles(fetch_model(hub, hub_settings(), [&](const ModelFiles& files) {
    check_settings(files, rope);
    read_tokenizer(files);
  }));
}

std::string ModelSource::name() const {
  if (!hub.name.empty()) return hub.name;
  const std::filesystem::path full = std::filesystem::absolute(path).lexically_normal();
  return (full.has_filename() ? full : full.parent_path()).filename();
}

HubSettings ModelSource::hub_settings() const {
  HubSettings settings = HubSettings::from_environment();
  if (!hub_token.empty()) settings.token = hub_token;
  if (offline) settings.offline = true;
  return settings;
}

std::string choose_device(std::string asked) {
  asked = lower_case(asked);
  if (asked.empty() || asked == "auto") return default_device();
  if (asked == "cpu" || asked == "none") return "cpu";
  if (asked.find(',') != std::string::npos)
    throw FlagError(fmt::format("--device takes one device here, not {}", quote(asked)));
  for (const std::string& name : device_names()) {
    std::string joined = name;  // "cuda0"
    std::erase(joined, ':');
    if (asked == joined || asked + ":0" == name) return name;
  }
  kernel_sets(asked);  // Refuses an unknown name now, rather than after a download.
  return asked;
}

std::string read_utf8(const std::string& path) {
  std::string text = read_text(path);
  const std::string valid = to_valid_utf8(text);
  const auto fault =
      std::min(std::ranges::mismatch(text, valid).in1, std::ranges::find(text, '\0'));
  if (fault != text.end())
    refuse(path, "line {} is not UTF-8 text{}; save the file as UTF-8",
           1 + std::count(text.begin(), fault, '\n'), *fault == '\0' ? " (it has a NUL byte)" : "");
  return text;
}

void choose_devices(RunnerOptions& options) {
  const std::string asked = options.gpu_layers == 0 ? "cpu" : options.device;
  std::vector<std::string> names;
  for (std::string name : split_list(asked)) {
    std::erase(name, ' ');
    if (name.empty()) throw FlagError(fmt::format("--device {} lacks a name", quote(asked)));
    names.push_back(choose_device(name));
  }
  if (names.empty()) default_device();  // Throws if there is none.
  options.device = lower_case(asked) == "auto" ? "" : fmt::to_string(fmt::join(names, ","));
}

Tokenizer read_tokenizer(const ModelFiles& files) {
  try {
    return Tokenizer(read_vocabulary(files));
  } catch (const TokenizerError& error) {
    refuse(files.path(), "{}", error.what());
  }
}

std::optional<ChatTemplate> read_chat_template(const ModelFiles& files,
                                               const Tokenizer& tokenizer) {
  if (files.format() == FileFormat::kGguf)
    return ChatTemplate::from_gguf(files.metadata(), tokenizer);
  const std::optional<ChatTemplate> own = ChatTemplate::from_hugging_face(
      files.side_json("tokenizer_config.json"), files.side_text("chat_template.jinja").value_or(""),
      tokenizer);
  return own ? own : read_processor_template(files, tokenizer);
}

std::optional<ChatTemplate> read_processor_template(const ModelFiles& files,
                                                    const Tokenizer& tokenizer) {
  if (files.format() == FileFormat::kGguf) return std::nullopt;
  return ChatTemplate::from_hugging_face(files.side_json("chat_template.json"), "", tokenizer);
}

}  // namespace tessera::cli

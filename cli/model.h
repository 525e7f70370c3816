// From the flags that name a model and a device to the things themselves.
#pragma once

#include <optional>
#include <string>

#include "runtime/load.h"
#include "text/chat/chat_template.h"
#include "text/tokenizer/tokenizer.h"
#include "weights/hub/hub.h"
#include "weights/model_files.h"

namespace tessera::cli {

struct ModelSource {
  std::string path;  // -m
  HubModel hub;      // -hf, --hf-file, --revision
  std::string hub_token;
  bool offline = false;

  // Downloads what is missing, unless the model would be refused even with these flags.
  ModelFiles open(const RopeFlags& rope = {}) const;
  std::string name() const;
  HubSettings hub_settings() const;
};

// The device that --device asks for, in tessera's spelling or llama.cpp's, or else the best one.
// A build for a GPU never falls back to the CPU: that is an error.
std::string choose_device(std::string asked);
// The same for RunnerOptions::device, which is a list. An empty one leaves the choice to placement.
void choose_devices(RunnerOptions& options);

// A user's text file. One in another encoding is refused.
std::string read_utf8(const std::string& path);

Tokenizer read_tokenizer(const ModelFiles& files);
// These throw TemplateError if the template does not parse. The first gives the tokenizer's, or
// else the second's: the one in a folder's chat_template.json.
std::optional<ChatTemplate> read_chat_template(const ModelFiles& files, const Tokenizer& tokenizer);
std::optional<ChatTemplate> read_processor_template(const ModelFiles& files,
                                                    const Tokenizer& tokenizer);

}  // namespace tessera::cli

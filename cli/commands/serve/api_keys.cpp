#include "cli/commands/serve/api_keys.h"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <cstdlib>
#include <stdexcept>

#include "server/key_list.h"
#include "weights/file.h"

namespace tessera::cli {
namespace {

using Keys = std::vector<std::string>;
using KeyReader = Keys (*)(const std::string& value);

Keys read_list(const std::string& list) { return parse_key_list(list); }

Keys read_single(const std::string& key) {
  const std::string trimmed = CLI::detail::trim_copy(key);
  return trimmed.empty() ? Keys() : Keys{trimmed};
}

Keys read_key_file(const std::string& given) {
  const std::string path = expand_tilde(CLI::detail::trim_copy(given));
  if (path.empty()) throw std::invalid_argument("it needs a path");
  Keys keys = parse_key_file(read_utf8(path));
  if (keys.empty()) refuse(path, "there is no key in this file");
  return keys;
}

}  // namespace

GatheredKeys gather_api_keys(const ServeOptions& options) {
  GatheredKeys all;
  const auto add = [&all](const char* source, const std::string& value, KeyReader read) {
    try {
      const Keys keys = read(value);
      if (keys.empty())
        throw std::invalid_argument("an API key must not be empty; leave it unset to need none");
      all.keys.insert(all.keys.end(), keys.begin(), keys.end());
      all.sources.emplace_back(source);
    } catch (const std::invalid_argument& error) {
      throw std::invalid_argument(fmt::format("{}: {}", source, error.what()));
    }
  };
  const auto add_variable = [&add](const char* name, KeyReader read) {
    if (const char* const value = std::getenv(name)) add(name, value, read);
  };

  // CLI11 takes an empty variable for an unset one, so the flags' own variables are read again
  // here.
  for (const std::string& list : options.api_keys) add("--api-key", list, read_list);
  if (options.api_keys.empty()) {
    add_variable("TESSERA_API_KEY", read_list);
    add_variable("VLLM_API_KEY", read_single);  // vLLM does not split it, and the flag replaces it.
  }
  if (options.api_key_file.empty())
    add_variable("TESSERA_API_KEY_FILE", read_key_file);
  else
    add("--api-key-file", options.api_key_file, read_key_file);
  // llama-server adds these to its flags' keys.
  add_variable("LLAMA_API_KEY", read_list);
  add_variable("LLAMA_ARG_API_KEY_FILE", read_key_file);
  return all;
}

}  // namespace tessera::cli

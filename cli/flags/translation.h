// From a command line for llama-server, vLLM or tessera to the flags that `serve` declares.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tessera::cli {

enum class Takes : uint8_t { kNothing, kSwitchValue, kValue };  // A switch's value is optional.

struct OwnFlag {
  std::string name;  // The long one.
  Takes takes = Takes::kValue;
  std::string variable;
};
using OwnFlags = std::map<std::string, OwnFlag>;  // By each of their names.

struct Setting {
  std::string flag;                // The long name of an own flag.
  std::vector<std::string> words;  // For CLI11, with the flag.
  std::string origin;              // A variable or a file to blame, if it was not typed.
};

// Reads flags, and collects every fault instead of stopping at the first. No message shows a key.
class Translation {
 public:
  explicit Translation(const OwnFlags& own) : own_(&own) {}

  void read_arguments(const std::vector<std::string>& arguments);
  // LLAMA_ARG_*, for the flags that have neither been read nor have a TESSERA_ variable.
  void read_variables();
  // `key` is a flag without its dashes, or a LLAMA_ARG_ variable.
  void read_key(const std::string& key, const std::string& value, const std::string& origin);

  // The value of a switch. One that is neither true nor false is a fault, and gives nothing.
  std::optional<bool> read_switch(const std::string& name, const std::string& value,
                                  const std::string& origin);

  Translation blank() const { return Translation(*own_); }
  bool has(std::string_view flag) const;

  std::vector<Setting> settings;
  std::vector<std::string> faults;
  std::map<std::string_view, std::vector<std::string>> ignored;  // Flags, by the reason.

 private:
  using Words = std::span<const std::string>;

  const OwnFlag* find_own(const std::string& name) const;
  std::optional<int> count_values(const std::string& name) const;  // Nothing if it is unknown.
  std::vector<std::string> take_values(const std::string& name, Words& rest) const;
  void read_flag(const std::string& word, Words& rest);
  void read_model(const std::string& word, bool may_be_key);
  void apply(const std::string& name, const std::vector<std::string>& values,
             const std::string& origin);
  void set(const OwnFlag& flag, const std::vector<std::string>& values, const std::string& origin);
  std::string describe_unknown(const std::string& name) const;

  const OwnFlags* own_;
};

// The flag that a LLAMA_ARG_ variable stands for.
std::string flag_of_variable(std::string_view variable);

}  // namespace tessera::cli

#include "cli/flags/translation.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <filesystem>
#include <numeric>
#include <sstream>
#include <utility>

#include "cli/flags/arguments.h"
#include "cli/flags/foreign_flags.h"
#include "server/http/hosts.h"

namespace tessera::cli {
namespace {

constexpr std::string_view kVariablePrefix = "LLAMA_ARG_";
constexpr std::string_view kYes = "1 on true enabled", kNo = "0 off false disabled";

// Those that are not named after their flags.
constexpr std::pair<std::string_view, std::string_view> kVariables[] = {
    {"N_PARALLEL", "--parallel"},
    {"BATCH", "--batch-size"},
    {"UBATCH", "--ubatch-size"},
    {"CHECKPOINT_MIN_SPACING_NT", "--checkpoint-min-step"},
    {"ROPE_SCALING_TYPE", "--rope-scaling"},
    {"DIO", "--direct-io"},
    {"STATIC_PATH", "--path"},
    {"ENDPOINT_METRICS", "--metrics"},
    {"ENDPOINT_PROPS", "--props"},
    {"ENDPOINT_SLOTS", "--slots"},
    {"NO_ENDPOINT_SLOTS", "--no-slots"},
    {"THINK", "--reasoning-format"},
    {"THINK_BUDGET", "--reasoning-budget"},
    {"THINK_BUDGET_MESSAGE", "--reasoning-budget-message"},
    {"SPEC_DRAFT_HF_REPO", "--hf-repo-draft"},
    {"SPEC_DRAFT_CACHE_TYPE_K", "--spec-draft-type-k"},
    {"SPEC_DRAFT_CACHE_TYPE_V", "--spec-draft-type-v"},
};

std::vector<std::string> words_of(std::string_view list) {
  std::istringstream stream{std::string(list)};
  std::vector<std::string> words;
  for (std::string word; stream >> word;) words.push_back(word);
  return words;
}

std::optional<double> as_number(const std::string& text) {
  char* end = nullptr;
  const double number = std::strtod(text.c_str(), &end);
  return text.empty() || *end != '\0' ? std::nullopt : std::optional(number);
}

// 0.0 is 0, and Off is off.
bool is_among(const std::string& value, std::string_view list) {
  return std::ranges::any_of(words_of(list), [&](const std::string& word) {
    return lower_case(value) == word || (as_number(word) && as_number(word) == as_number(value));
  });
}

template <class Suits>
const ForeignFlags* find_foreign(const std::string& name, Suits suits) {
  for (const ForeignFlags& row : foreign_flags())
    if (row.names.find(name) != std::string_view::npos &&
        std::ranges::count(words_of(row.names), name) > 0 && suits(row))
      return &row;
  return nullptr;
}

std::string name_of(const std::string& word) {
  std::string name = word.substr(0, word.find('='));
  if (name.starts_with("--")) std::ranges::replace(name, '_', '-');
  return name;
}

// A swap of two neighbours counts as one edit.
size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> older, old, row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (size_t i = 1; i <= a.size(); ++i) {
    older = std::exchange(old, row);
    row[0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      row[j] = std::min({old[j] + 1, row[j - 1] + 1, old[j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        row[j] = std::min(row[j], older[j - 2] + 1);
    }
  }
  return row.back();
}

bool exists(const std::string& path) {
  std::error_code unreadable;
  return std::filesystem::exists(path, unreadable);
}

// OWNER/NAME, as vLLM takes it, unless it could be meant as a path.
bool is_repository(const std::string& word) {
  return std::ranges::count(word, '/') == 1 && std::isalnum(static_cast<uint8_t>(word[0])) != 0 &&
         !word.ends_with('/') && !word.ends_with(".gguf") &&
         !exists(word.substr(0, word.find('/')));
}

}  // namespace

std::string flag_of_variable(std::string_view variable) {
  variable.remove_prefix(kVariablePrefix.size());
  for (const auto& [name, flag] : kVariables)
    if (name == variable) return std::string(flag);
  return name_of("--" + lower_case(variable));
}

bool Translation::has(std::string_view flag) const {
  return std::ranges::count(settings, flag, &Setting::flag) > 0;
}

const OwnFlag* Translation::find_own(const std::string& name) const {
  const auto found = own_->find(std::string(full_spelling(name)));
  return found == own_->end() ? nullptr : &found->second;
}

std::optional<int> Translation::count_values(const std::string& name) const {
  if (const OwnFlag* own = find_own(name)) return own->takes == Takes::kNothing ? 0 : 1;
  const ForeignFlags* const row = find_foreign(name, [](const ForeignFlags&) { return true; });
  return row != nullptr ? std::optional(row->values) : std::nullopt;
}

void Translation::read_arguments(const std::vector<std::string>& arguments) {
  const bool has_key = std::ranges::any_of(arguments, announces_key);
  std::vector<std::string> bare;
  for (Words rest = arguments; !rest.empty();) {
    const std::string& word = rest.front();
    rest = rest.subspan(1);
    if (word.starts_with('-'))
      read_flag(word, rest);
    else
      bare.push_back(word);
  }
  for (const std::string& word : bare) read_model(word, has_key);
}

// After a variable that expands to nothing, the next flag must not be taken for the value.
std::vector<std::string> Translation::take_values(const std::string& name, Words& rest) const {
  const int count = count_values(name).value_or(0);
  const OwnFlag* const own = find_own(name);
  const auto is_value = [&](const std::string& word) {
    if (own != nullptr && own->takes == Takes::kSwitchValue)
      return is_among(word, kYes) || is_among(word, kNo) || is_among(word, "auto");
    return !word.starts_with('-') || (count != kManyValues && !count_values(name_of(word)));
  };
  std::vector<std::string> values;
  for (; !rest.empty() && std::ssize(values) != count && is_value(rest.front());
       rest = rest.subspan(1))
    values.push_back(rest.front());
  return values;
}

void Translation::read_flag(const std::string& word, Words& rest) {
  const std::string name = name_of(word);
  const std::optional<int> count = count_values(name);
  if (!count) {
    const std::string letter = word.substr(0, 2);
    if (word.size() > 2 && std::isalpha(static_cast<uint8_t>(word[2])) == 0 &&
        count_values(letter) == 1)
      return apply(letter, {word.substr(2)}, {});  // -c4096
    faults.push_back(describe_unknown(name));
    if (name.size() == word.size() && !rest.empty() &&
        (!rest.front().starts_with('-') || as_number(rest.front())))
      rest = rest.subspan(1);  // Its value would only be a second fault.
    return;
  }
  if (name.size() < word.size()) {
    const std::string value = word.substr(name.size() + 1);
    return *count == 0 ? read_key(name.substr(name.find_first_not_of('-')), value, {})
                       : apply(name, {value}, {});
  }
  const std::vector<std::string> values = take_values(name, rest);
  const OwnFlag* const own = find_own(name);
  if (std::ssize(values) >= std::abs(*count) ||
      (own != nullptr && own->takes == Takes::kSwitchValue))
    return apply(name, values, {});
  faults.push_back(fmt::format("{} needs a value{}", name,
                               rest.empty() ? "" : " before " + name_of(rest.front())));
}

void Translation::read_model(const std::string& word, bool may_be_key) {
  const bool plausible =
      exists(word) || word.ends_with(".gguf") || word.find('/') != std::string::npos;
  if (plausible && !has("--model") && !has("--hf-repo")) return apply("--model", {word}, {});
  faults.push_back("not expected: " + (may_be_key ? "[hidden, as it may be a key]" : word));
}

void Translation::read_variables() {
  const auto is_given = [this](const std::string& flag) {
    const char* const value = std::getenv(own_->at(flag).variable.c_str());
    return has(flag) || (value != nullptr && *value != '\0');
  };
  const bool has_model = is_given("--model") || is_given("--hf-repo");
  Translation found(*own_);
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string name = name_of(*entry);
    // gather_api_keys() reads the file of keys, which adds to the flags'.
    if (!name.starts_with(kVariablePrefix) || name == "LLAMA_ARG_API_KEY_FILE") continue;
    const char* const value = std::getenv(name.c_str());
    if (value == nullptr || *value == '\0') continue;
    if (count_values(flag_of_variable(name)))
      found.read_key(name, value, name);
    else
      ignored["there is no such setting"].push_back(name);
  }
  std::erase_if(found.settings, [&](const Setting& setting) {
    return is_given(setting.flag) ||
           (has_model && is_among(setting.flag, "--model --hf-repo --hf-file"));
  });
  settings.insert(settings.begin(), found.settings.begin(), found.settings.end());
  faults.insert(faults.end(), found.faults.begin(), found.faults.end());
  for (const auto& [reason, names] : found.ignored)
    ignored[reason].insert(ignored[reason].end(), names.begin(), names.end());
}

std::optional<bool> Translation::read_switch(const std::string& name, const std::string& value,
                                             const std::string& origin) {
  if (is_among(value, kYes) || is_among(value, kNo)) return is_among(value, kYes);
  faults.push_back(fmt::format("{}{}{} is true or false, not {:?}", origin,
                               origin.empty() ? "" : ": ", name, value));
  return std::nullopt;
}

void Translation::read_key(const std::string& key, const std::string& value,
                           const std::string& origin) {
  std::string name = key.starts_with(kVariablePrefix) ? flag_of_variable(key) : name_of("--" + key);
  if (!count_values(name) && count_values("-" + key)) name = "-" + key;
  const std::string where = origin.empty() ? "" : origin + ": ";
  const std::optional<int> count = count_values(name);
  if (!count) return faults.push_back(where + describe_unknown(name));
  if (*count != 0) return apply(name, {value}, origin);
  const std::optional<bool> on = read_switch(name, value, origin);
  if (!on) return;

  const bool negative = name.starts_with("--no-");
  const std::string stem = name.substr(negative ? 5 : name.find_first_not_of('-'));
  const std::string opposite = (negative ? "--" : "--no-") + stem;
  const auto [chosen, other] = *on ? std::pair(name, opposite) : std::pair(opposite, name);
  if (const OwnFlag* own = find_own(other))  // A line of a preset may undo an earlier one.
    std::erase_if(settings, [&](const Setting& setting) { return setting.flag == own->name; });
  if (count_values(chosen) == 0) apply(chosen, {}, origin);
}

void Translation::apply(const std::string& name, const std::vector<std::string>& values,
                        const std::string& origin) {
  const OwnFlag* const own = find_own(name);
  const ForeignFlags* const row = find_foreign(name, [&](const ForeignFlags& flags) {
    return flags.when.empty() ? own == nullptr : !values.empty() && is_among(values[0], flags.when);
  });
  if (row == nullptr) {
    const bool on_hub = name == "--model" && is_repository(values[0]);
    return set(on_hub ? own_->at("--hf-repo") : *own, values, origin);
  }
  const std::string shown = row->when.empty() ? name : name + " " + values[0];
  switch (row->fate) {
    case Fate::kWorks: return set(own_->at(std::string(row->text)), values, origin);
    case Fate::kIgnored: return ignored[row->text].push_back(shown);
    case Fate::kRefused:
      faults.push_back(
          fmt::format("{}{}{}: {}", origin, origin.empty() ? "" : ": ", shown, row->text));
  }
}

void Translation::set(const OwnFlag& flag, const std::vector<std::string>& values,
                      const std::string& origin) {
  Setting& setting = settings.emplace_back(Setting{flag.name, {flag.name}, origin});
  if (flag.takes == Takes::kNothing || values.empty()) return;
  if (flag.takes == Takes::kSwitchValue && !is_among(values[0], "auto"))
    setting.words.push_back(is_among(values[0], kYes)  ? "on"
                            : is_among(values[0], kNo) ? "off"
                                                       : values[0]);
  else
    setting.words.push_back(fmt::to_string(fmt::join(values, ",")));
}

std::string Translation::describe_unknown(const std::string& name) const {
  constexpr size_t kLongestName = 64;
  std::vector<std::string> known;
  for (const auto& [spelling, flag] : *own_)
    known.insert(known.end(), {spelling, std::string(brief_spelling(spelling))});
  for (const ForeignFlags& row : foreign_flags())
    for (std::string& spelling : words_of(row.names)) known.push_back(std::move(spelling));
  const std::string typed = name.substr(0, kLongestName);
  const auto distance = [&](const std::string& other) { return edit_distance(typed, other); };
  const std::string& nearest = *std::ranges::min_element(known, {}, distance);
  const bool close = distance(nearest) <= std::clamp<size_t>(typed.size() / 4, 1, 3);
  return fmt::format("there is no option {}{}", typed,
                     close && !nearest.empty() ? ": did you mean " + nearest + "?" : "");
}

}  // namespace tessera::cli

#include "text/grammar/schema/values.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "text/grammar/regex.h"
#include "text/reply/white_space.h"

namespace tessera::grammar {
namespace {

// Text that a reader would take for a number, an array or an object.
const Automaton& json_lookalikes() {
  static const Automaton texts = [] {
    Budget budget;
    return matching(R"(^[ \t-\r]*(-?\d[\d.eE+-]*|[\[{][^]*[\]}])[ \t-\r]*$)", budget);
  }();
  return texts;
}

}  // namespace

Values::Values(const Json& root, Notation& notation, KeyOrder order)
    : root_(root),
      order_(order),
      notation_(notation),
      rules_(notation.speller().rules()),
      budget_(rules_.budget()),
      schema_(root, budget_) {}

RuleId Values::whole(Types types) { return finish(value({&root_}, types)); }

RuleId Values::finish(RuleId root) {
  while (!unbuilt_.empty()) {
    const auto& [request, rule] = *unbuilt_.back();
    unbuilt_.pop_back();
    rules_.add_option(rule, build(request.first, request.second));
  }
  if (rules_.viable(root)) return root;
  if (!culprit_.empty()) refuse(culprit_, "leaves no value that meets it");
  throw GrammarError("no value meets the schema: what is 'required' is forbidden, or never ends");
}

RuleId Values::noted(RuleId rule, std::string_view keyword) {
  if (rule == Rules::kNever && !keyword.empty()) culprit_ = keyword;
  return rule;
}

RuleId Values::value(const Schemas& schemas, Types types) {
  std::vector<RuleId> options;
  for (Schemas& way : schema_.alternatives(schemas)) {
    const auto [entry, is_new] = known_.try_emplace({std::move(way), types});
    if (is_new) {
      entry->second = rules_.open_choice();
      unbuilt_.push_back(&*entry);
    }
    options.push_back(entry->second);
  }
  return rules_.choice(std::move(options));
}

RuleId Values::build(const Schemas& schemas, Types types) {
  budget_.spend(16 * schemas.size());
  std::vector<RuleId> options;
  if (const auto values = schema_.listed_values(schemas)) {
    for (const Json* value : *values)
      if ((type_of(*value) & types) != 0) options.push_back(notation_.constant(*value));
    return noted(rules_.choice(std::move(options)),
                 each(schemas, "enum").empty() ? "const" : "enum");
  }
  types &= intended_types(schemas);
  if (types == 0) return noted(Rules::kNever, "type");
  if ((types & kNull) != 0) options.push_back(notation_.constant(Json()));
  if ((types & kBoolean) != 0)
    options.insert(options.end(), {notation_.constant(true), notation_.constant(false)});
  if ((types & kNumber) != 0)
    options.push_back(
        noted(notation_.number(number_limits(schemas)), constraint_on(schemas, kNumber)));
  if ((types & kString) != 0)
    options.push_back(noted(notation_.string(schema_.strings(schemas), most(schemas, "maxLength")),
                            constraint_on(schemas, kString)));
  if ((types & kArray) != 0) options.push_back(noted(array(schemas), "minItems"));
  if ((types & kObject) != 0)
    options.push_back(object(
        schemas, {.brackets = notation_.object(),
                  .named_key = [this](std::string_view name) { return notation_.key(name); },
                  .unnamed_key = [this](const Automaton& names) { return notation_.key(names); },
                  .value = [this](const Schemas& own) { return value(own); }}));
  return rules_.choice(std::move(options));
}

RuleId Values::tagged(const ArgumentTags& tags) {
  const RuleId before_key = notation_.speller().markup(tags.before_key);
  return arguments(
      {.named_key =
           [&](std::string_view name) {
             const bool fits =
                 name.find_first_of("<>\"\n") == std::string_view::npos && name == trim_space(name);
             return fits ? rules_.sequence({before_key, rules_.text(name)})
                         : noted(Rules::kNever, "properties");
           },
       .unnamed_key =
           [&](const Automaton& names) {
             return rules_.sequence(
                 {before_key, notation_.raw_string(names.both(bare_keys(), budget_), kUnlimited)});
           },
       .value = [&](const Schemas& schemas) { return tagged_value(schemas, tags); }});
}

RuleId Values::keywords() {
  const Automaton keys = bare_keys().without(matching("[=()]", budget_), budget_);
  const RuleId equals = rules_.text("=");
  return arguments(
      {.brackets = {.open = rules_.text("("),
                    .close = rules_.text(")"),
                    .between = notation_.object().between},
       .named_key =
           [&](std::string_view name) {
             return keys.matches(name) ? rules_.sequence({rules_.text(name), equals})
                                       : noted(Rules::kNever, "properties");
           },
       .unnamed_key =
           [&](const Automaton& names) {
             return rules_.sequence(
                 {notation_.raw_string(names.both(keys, budget_), kUnlimited), equals});
           },
       .value = [&](const Schemas& schemas) { return value(schemas); }});
}

RuleId Values::arguments(const ObjectSyntax& syntax) {
  std::vector<RuleId> options;
  for (const Schemas& way : schema_.alternatives({&root_})) {
    if (schema_.listed_values(way))
      refuse("enum", "or 'const' is not supported for all of a tool's arguments at once");
    options.push_back((intended_types(way) & kObject) != 0 ? object(way, syntax)
                                                           : noted(Rules::kNever, "type"));
  }
  return finish(rules_.choice(std::move(options)));
}

RuleId Values::tagged_value(const Schemas& schemas, const ArgumentTags& tags) {
  const std::vector<Schemas> ways = schema_.alternatives(schemas);
  // Where the tags are alike, a string must not read as a value of a type that has constraints.
  const bool ambiguous =
      tags.before_string == tags.before_json && std::ranges::any_of(ways, [](const Schemas& way) {
        return !way.empty() && each(way, "enum").empty() && each(way, "const").empty() &&
               (allowed_types(way) & (kNumber | kArray | kObject)) != 0;
      });
  std::vector<RuleId> texts;
  const auto add_texts = [&](Automaton set, int max_length) {
    if (tags.cdata) {
      const Automaton inner = set.without(containing(kCdataClose, budget_), budget_);
      texts.push_back(
          rules_.sequence({rules_.text(kCdataOpen), notation_.raw_string(inner, max_length),
                           rules_.text(kCdataClose)}));
      set = set.without(containing(kCdataOpen, budget_), budget_);
    }
    texts.push_back(notation_.raw_string(set, max_length));
  };
  for (const Schemas& way : ways) {
    if (const auto values = schema_.listed_values(way)) {
      for (const Json* listed : *values) {
        const auto* text = listed->get_ptr<const std::string*>();
        if (text == nullptr || (ambiguous && json_lookalikes().matches(*text))) continue;
        if (tags.cdata)
          add_texts(exactly({*text}, budget_), kUnlimited);
        else
          texts.push_back(notation_.raw_string(*text));
      }
    } else if ((intended_types(way) & kString) != 0) {
      Automaton set = schema_.strings(way);
      if (ambiguous) set = set.without(json_lookalikes(), budget_);
      add_texts(std::move(set), most(way, "maxLength"));
    }
  }
  Speller& speller = notation_.speller();
  const RuleId text =
      rules_.sequence({speller.markup(tags.before_string), rules_.choice(std::move(texts))});
  const RuleId json =
      rules_.sequence({speller.markup(tags.before_json), value(schemas, kAnyType & ~kString)});
  return rules_.sequence({rules_.choice({text, json}), speller.markup(tags.after_value)});
}

}  // namespace tessera::grammar

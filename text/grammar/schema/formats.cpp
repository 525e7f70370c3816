#include "text/grammar/schema/formats.h"

#include <map>
#include <string>

#include "text/grammar/regex.h"

namespace tessera::grammar {
namespace {

using Patterns = std::map<std::string_view, std::string>;

void add_times(Patterns& patterns) {
  const std::string fourth = "(0[48]|[2468][048]|[13579][26])";
  const std::string day =
      R"(((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31))";
  const std::string year = R"(([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9]))";
  const std::string leap_year = R"((\d\d)" + fourth + "|" + fourth + "00)";
  const std::string date = "(" + year + "-" + day + "|" + leap_year + "-02-29)";
  const std::string minute = R"(([01]\d|2[0-3]):[0-5]\d)";
  const std::string time = minute + R"(:[0-5]\d(\.\d{1,9})?(Z|[+-])" + minute + ")";
  patterns["date"] = date;
  patterns["time"] = time;
  patterns["date-time"] = date + "T" + time;

  // A run of units, with none left out between the first and the last.
  const auto units = [](const std::string& letters) {
    const auto unit = [&](int i) { return R"(\d{1,6})" + letters.substr(i, 1); };
    const std::string lesser = unit(1) + "(" + unit(2) + ")?";
    return "(" + unit(0) + "(" + lesser + ")?|" + lesser + "|" + unit(2) + ")";
  };
  const std::string clock = "T" + units("HMS");
  patterns["duration"] = "P(" + units("YMD") + "(" + clock + ")?|" + clock + R"(|\d{1,6}W))";
}

void add_addresses(Patterns& patterns) {
  const std::string label = "[A-Za-z0-9]([A-Za-z0-9-]{0,38}[A-Za-z0-9])?";
  const std::string host = label + R"((\.)" + label + "){0,5}";
  const std::string atom = "[A-Za-z0-9_%+'-]+";
  patterns["hostname"] = host;
  patterns["email"] = atom + R"((\.)" + atom + ")*@(" + label + R"(\.){1,4}[A-Za-z]{2,24})";

  const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  patterns["ipv4"] = octet + R"((\.)" + octet + "){3}";

  // Up to `most` groups. With "::" in an address, there are at most seven in all.
  const std::string group = "[0-9a-fA-F]{1,4}";
  const auto groups = [&](int most) {
    return most == 0 ? "" : "(" + group + "(:" + group + "){0," + std::to_string(most - 1) + "})?";
  };
  std::string ipv6 = group + "(:" + group + "){7}";
  for (int before = 0; before <= 7; ++before)
    ipv6 += "|" + groups(before) + "::" + groups(7 - before);
  patterns["ipv6"] = ipv6;

  const std::string letter = R"(([\w.~!$&'()*+,;=@-]|%[0-9A-Fa-f]{2}))";
  const std::string segment = "(" + letter + "|:)";
  const std::string path = "(/" + segment + "*)*";
  const std::string tail = R"((\?()" + segment + "|[/?])*)?(#(" + segment + "|[/?])*)?";
  const std::string uri = "[a-z][a-z0-9+.-]{0,15}:(//[A-Za-z0-9][A-Za-z0-9.-]*(:\\d{1,5})?|" +
                          segment + "+)" + path + tail;
  patterns["uri"] = patterns["url"] = uri;
  patterns["uri-reference"] = uri + "|(/?" + letter + "+" + path + "|/)?" + tail;
}

void add_identifiers(Patterns& patterns) {
  const auto hex = [](int count) { return "[0-9a-fA-F]{" + std::to_string(count) + "}"; };
  const auto uuid = [&](const std::string& version, const std::string& variant) {
    return hex(8) + "-" + hex(4) + "-" + version + hex(3) + "-" + variant + hex(3) + "-" + hex(12);
  };
  patterns["uuid"] = uuid(hex(1), hex(1));
  patterns["uuid4"] = uuid("4", "[89abAB]");
  patterns["byte"] = patterns["base64"] =
      "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?";
}

}  // namespace

const Automaton* format_strings(std::string_view format) {
  static const auto formats = [] {
    Patterns patterns;
    add_times(patterns);
    add_addresses(patterns);
    add_identifiers(patterns);
    std::map<std::string_view, Automaton> all;
    Budget budget;
    for (const auto& [name, pattern] : patterns)
      all.emplace(name, matching("^(" + pattern + ")$", budget));
    return all;
  }();
  const auto entry = formats.find(format);
  return entry == formats.end() ? nullptr : &entry->second;
}

}  // namespace tessera::grammar

#include "server/api/openai/response_store.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

namespace tessera {
namespace {

constexpr size_t kIndexBytes = 256;  // For the nodes of an entry or an item.
constexpr std::string_view kWhyNot =
    "It was not stored, belongs to another key, or was dropped for room or at a restart.";

bool is_reference(const Json& item) {
  if (!item.is_object()) return false;
  const Json type = item.value("type", Json());
  return type == "item_reference" ||
         (type.is_null() && item.contains("id") && !item.contains("role"));
}

}  // namespace

Job ResponseStore::read(Json& body, const ServedModel& model, const std::string& tenant) {
  body["input"] = whole_input(Field::of(body), tenant);
  const Json previous = body.value("previous_response_id", Json());
  body.erase("previous_response_id");
  const Field fields = Field::of(body);
  Job job = read_response(fields, model);
  const bool stored = fields["store"].flag(true);
  std::string input = dump(body["input"]);
  if (input.size() > kMaxHistoryBytes)
    fields["input"].refuse(
        fmt::format("may hold at most {} MiB with what it refers to", kMaxHistoryBytes >> 20));
  job.writer->add_members({{"store", stored}, {"previous_response_id", previous}});
  if (stored)
    job.writer->on_whole_reply = [this, tenant, input = std::move(input)](const Json& response) {
      add(tenant, input, response);
    };
  return job;
}

Json ResponseStore::whole_input(const Field& body, const std::string& tenant) {
  Json items = Json::array();
  const Field input = body["input"];
  if (const Field previous = body["previous_response_id"]) {
    const auto entry = find_response(previous.text(), tenant, "previous_response_id");
    items = Json::parse(entry->input);
    Json response = Json::parse(entry->response);
    for (Json& item : response["output"]) items.push_back(std::move(item));
    if (!input) return items;
  }
  if (input.json().is_string()) {
    items.push_back({{"role", "user"}, {"content", input.text()}});
    return items;
  }
  for (size_t i = 0, referred = 0; i < input.size(); ++i) {
    const Field item = input.at(i);
    if (!is_reference(item.json())) {
      items.push_back(item.json());
      continue;
    }
    const std::string& id = item["id"].text();
    const auto entry = find(id, tenant);
    if (!entry || !entry->items.contains(id))
      throw ApiError(404, fmt::format("Item with id {} not found. {}", describe(id), kWhyNot),
                     "input");
    referred += entry->items.at(id).size();
    if (referred > kMaxHistoryBytes)
      input.refuse(fmt::format("may refer to at most {} MiB", kMaxHistoryBytes >> 20));
    items.push_back(Json::parse(entry->items.at(id)));
  }
  return items;
}

std::string ResponseStore::retrieve(const std::string& id, const std::string& tenant) {
  return find_response(id, tenant, "")->response;
}

std::string ResponseStore::remove(const std::string& id, const std::string& tenant) {
  find_response(id, tenant, "");
  const std::scoped_lock lock(mutex_);
  Shelf& shelf = shelves_[tenant];
  if (const auto found = shelf.by_id.find(id); found != shelf.by_id.end())
    erase(shelf, found->second);
  return dump({{"id", id}, {"object", "response"}, {"deleted", true}});
}

std::shared_ptr<const ResponseStore::Entry> ResponseStore::find(const std::string& id,
                                                                const std::string& tenant) {
  const std::scoped_lock lock(mutex_);
  Shelf& shelf = shelves_[tenant];
  const auto found = shelf.by_id.find(id);
  if (found == shelf.by_id.end()) return nullptr;
  shelf.entries.splice(shelf.entries.end(), shelf.entries, found->second);
  return *found->second;
}

std::shared_ptr<const ResponseStore::Entry> ResponseStore::find_response(const std::string& id,
                                                                         const std::string& tenant,
                                                                         const std::string& field) {
  std::shared_ptr<const Entry> entry = find(id, tenant);
  if (entry && entry->id == id) return entry;
  throw ApiError(field.empty() ? 404 : 400,
                 fmt::format("Response with id {} not found. {}", describe(id), kWhyNot), field,
                 field.empty() ? "" : "previous_response_not_found");
}

void ResponseStore::add(const std::string& tenant, std::string input, const Json& response) {
  const auto entry = std::make_shared<Entry>(
      Entry{response["id"].get<std::string>(), std::move(input), dump(response)});
  entry->bytes = kIndexBytes + entry->input.size() + entry->response.size();
  for (const Json& item : response["output"])
    entry->bytes += kIndexBytes + (entry->items[item["id"].get<std::string>()] = dump(item)).size();

  const std::scoped_lock lock(mutex_);
  Shelf& shelf = shelves_[tenant];
  const auto place = shelf.entries.insert(shelf.entries.end(), entry);
  shelf.by_id[entry->id] = place;
  for (const auto& [id, item] : entry->items) shelf.by_id[id] = place;
  shelf.bytes += entry->bytes;
  bytes_ += entry->bytes;
  while (bytes_ > max_bytes_) {
    Shelf& fullest = std::ranges::max_element(shelves_, {}, [](const auto& named) {
                       return named.second.bytes;
                     })->second;
    erase(fullest, fullest.entries.begin());
  }
}

void ResponseStore::erase(Shelf& shelf, Entries::iterator place) {
  const Entry& entry = **place;
  shelf.by_id.erase(entry.id);
  for (const auto& [id, item] : entry.items) shelf.by_id.erase(id);
  shelf.bytes -= entry.bytes;
  bytes_ -= entry.bytes;
  shelf.entries.erase(place);
}

}  // namespace tessera

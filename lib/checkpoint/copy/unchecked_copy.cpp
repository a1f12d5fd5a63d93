#include "checkpoint/copy/unchecked_copy.hpp"

#include "format/names.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {
namespace {

// A copy writes the manifest last and a removal deletes it first, so that a manifest never names
// objects that one of them has left out.
std::vector<std::string> names_with_manifest_last(store::Store& place) {
  std::vector<std::string> names = place.list();
  std::ranges::stable_sort(names, {},
                           [](const std::string& name) { return name == format::manifest_name; });
  return names;
}

void copy_bytes(store::Object& from, store::Store& to, const std::string& name) {
  constexpr std::uint64_t chunk_bytes = 16 << 20;
  const std::uint64_t size_bytes = from.status().size_bytes;
  const auto out = to.create(name, {.most_bytes = size_bytes, .exact = true});
  std::vector<std::byte> chunk;
  for (std::uint64_t offset = 0; offset < size_bytes; offset += chunk.size()) {
    chunk.resize(std::min(chunk_bytes, size_bytes - offset));
    from.read(offset, chunk);
    out->append(chunk);
  }
  out->finish();
}

void remove_in_reverse(store::Store& place, const std::vector<std::string>& names) {
  std::for_each(names.rbegin(), names.rend(), [&](const std::string& name) { place.remove(name); });
}

} // namespace

void move_objects(aio::Context& context, const store::Place& from, const store::Place& to) {
  const std::unique_ptr<store::Store> source = store::open(context, from);
  const std::unique_ptr<store::Store> target = store::open(context, to);
  std::vector<std::string> copied;
  for (const std::string& name : names_with_manifest_last(*source)) {
    const std::shared_ptr<store::Object> object = source->open(name, {});
    if (!object) { // a folder of sealed files
      move_objects(context, from / from_utf8(name), to / from_utf8(name));
      continue;
    }
    copy_bytes(*object, *target, name);
    copied.push_back(name);
  }
  target->persist();
  remove_in_reverse(*source, copied);
}

void remove_objects(aio::Context& context, const store::Place& place) {
  const std::unique_ptr<store::Store> objects = store::open(context, place);
  remove_in_reverse(*objects, names_with_manifest_last(*objects));
  for (const std::string& name : objects->list_places())
    remove_objects(context, place / from_utf8(name));
}

} // namespace dscheckpoint::checkpoint

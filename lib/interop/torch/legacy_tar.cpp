// torch's first format, which the early files of its model zoo have. A tar archive holds `storages`
// and `tensors`, which are pickles between raw numbers, and `pickle`, whose IDs are their keys.
#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "format/endian.hpp"
#include "interop/torch/container.hpp"

#include <charconv>

namespace dscheckpoint::torch {
namespace {

using interop::Region;
using pickle::Kind;
using pickle::Value;

constexpr std::size_t tar_block_bytes = 512;

// The name in a tar header; empty if it is none.
std::string_view member_name(std::string_view header) {
  if (header.size() < tar_block_bytes || header.substr(257, 5) != "ustar") return {};
  return header.substr(0, std::min<std::size_t>(header.find('\0'), 100));
}

class TarReader {
public:
  TarReader(const Region& file, std::size_t most_pickle_bytes, const interop::Poll& poll)
      : most_pickle_bytes_(most_pickle_bytes), poll_(poll) {
    container_.content_bytes = file.size_bytes;
    constexpr unsigned most_members = 16;
    for (std::uint64_t at = 0, count = 0; count < most_members; ++count) {
      const std::string header = file.read_text(at, tar_block_bytes);
      const std::string_view name = member_name(header);
      if (name.empty()) break;
      std::uint64_t size = 0;
      std::from_chars(&header[124], &header[136], size, 8);
      if (!fits(at + tar_block_bytes, size, file.size_bytes)) {
        malformed("the file is truncated in its member {}", quote(name));
      }
      members_[std::string(name)] = file.part(at + tar_block_bytes, size);
      at += tar_block_bytes + round_up(size, tar_block_bytes);
    }
  }

  Container run() {
    read_storages();
    read_tensors();
    enter("pickle");
    container_.root = &take_pickle(rest_.size_bytes, [&](const Value& id) {
      if (id.is_sequence() && !id.items.empty()) return id.items[0]; // a module's class
      return known(pickle::key_text(id));
    });
    container_.storage = [all = std::move(storages_)](std::string_view key) {
      const auto found = all.find(key);
      if (found == all.end()) malformed("the storage {} is missing", quote(key));
      return found->second;
    };
    return std::move(container_);
  }

private:
  static constexpr std::size_t label_bytes = 256; // of a pickle with a key and a class

  void enter(const std::string& member) {
    if (!members_.contains(member)) malformed("its member {} is missing", quote(member));
    rest_ = members_.at(member);
  }

  Region take(std::uint64_t size_bytes) {
    Region part = rest_.part(0, size_bytes);
    rest_ = rest_.part(size_bytes, rest_.size_bytes - size_bytes);
    return part;
  }

  const Value& take_pickle(std::uint64_t most_bytes,
                           const std::function<Value*(const Value&)>& resolve = {}) {
    poll_();
    check_limit("the size of the pickle", container_.pickle_bytes += most_bytes,
                most_pickle_bytes_);
    const std::string_view source = container_.graph.keep(rest_.read_text(0, most_bytes));
    const pickle::Parsed parsed = pickle::parse(source, container_.graph, poll_, resolve);
    take(parsed.size_bytes);
    return *parsed.root;
  }

  Value* take_number() {
    const std::string bytes = take(8).read_text(0, 8);
    return container_.graph.add(
        {Kind::integer, format::load<std::int64_t>(bytes_of(bytes).data())});
  }

  Value* tuple(std::vector<Value*> items) {
    return container_.graph.add({Kind::tuple, 0, {}, std::move(items)});
  }
  Value* word(std::string value, Kind kind = Kind::string) {
    return container_.graph.add({kind, 0, container_.graph.keep(std::move(value))});
  }
  Value* persistent(std::vector<Value*> id) {
    return container_.graph.add({Kind::persistent, 0, {}, {tuple(std::move(id))}});
  }

  Value* known(const std::string& key) {
    const auto found = objects_.find(key);
    if (found == objects_.end()) malformed("it has no tensor or storage {}", quote(key));
    return found->second;
  }

  // They become what the later formats have in their pickles.
  void read_storages() {
    enter("storages");
    for (std::uint64_t left = take_pickle(label_bytes).whole(); left > 0; --left) {
      const Value& label = take_pickle(label_bytes); // (key, device, class)
      static_cast<void>(label.at(2));
      const std::string key = pickle::key_text(label.at(0));
      Value* own = objects_[key] =
          persistent({word("storage"), label.items[2], word(key), label.items[1], take_number()});
      storages_[key] = take(parse_storage(*own->items.front()).size_bytes);
    }
    // Each is (key, the key of the storage that it views, offset, element count).
    for (const Value* view : take_pickle(rest_.size_bytes).sequence()) {
      std::vector<Value*> id = known(pickle::key_text(view->at(1)))->items.front()->items;
      id.resize(5);
      static_cast<void>(view->at(2));
      id.push_back(tuple({view->items[0], view->items[2]}));
      objects_[pickle::key_text(view->at(0))] = persistent(std::move(id));
    }
  }

  void read_tensors() {
    enter("tensors");
    Value* rebuild = word("torch._utils._rebuild_tensor", Kind::global);
    for (std::uint64_t left = take_pickle(label_bytes).whole(); left > 0; --left) {
      const Value& label = take_pickle(label_bytes); // (key, the key of its storage, class)
      const auto rank = static_cast<std::uint32_t>(take_number()->number);
      check_limit("the number of dimensions", rank, limits::max_rank);
      std::array<Value*, 2> lists{tuple({}), tuple({})}; // the shape and the strides
      for (Value* list : lists) {
        while (list->items.size() < rank) list->items.push_back(take_number());
      }
      Value* arguments =
          tuple({known(pickle::key_text(label.at(1))), take_number(), lists[0], lists[1]});
      objects_[pickle::key_text(label.at(0))] = container_.graph.add(
          {Kind::object, 0, {}, {rebuild, arguments, nullptr, nullptr, nullptr}});
    }
  }

  std::size_t most_pickle_bytes_;
  const interop::Poll& poll_;
  Container container_;
  std::map<std::string, Region> members_;
  Region rest_; // of the member that is being read
  std::map<std::string, Value*> objects_;
  std::map<std::string, Region, std::less<>> storages_;
};

} // namespace

// An extended header and its one block of data may come first.
bool starts_as_legacy_tar(std::string_view start) {
  return member_name(start) == "sys_info" ||
         (start.size() > 2 * tar_block_bytes && member_name(start).ends_with("PaxHeader") &&
          member_name(start.substr(2 * tar_block_bytes)) == "sys_info");
}

Container open_legacy_tar(const Region& file, std::size_t most_pickle_bytes,
                          const interop::Poll& poll) {
  return TarReader(file, most_pickle_bytes, poll).run();
}

} // namespace dscheckpoint::torch

// Writing the nodes of a state tree. node.hpp says what they are.
#pragma once

#include "format/state/node.hpp"

namespace dscheckpoint::state {

// Lists and scalars are written with json::Writer's own methods.
class Writer : public json::Writer {
public:
  // Opens a tagged node. Write its content, then any further members, and call end_node().
  Writer& begin_node(std::string_view tag) { return chain(begin_object().key(tag)); }
  Writer& end_node() { return chain(end_object()); }
  // Writes a whole node whose content is text, such as a tensor's name.
  Writer& text_node(std::string_view tag, std::string_view content) {
    return chain(begin_node(tag).string(content)).end_node();
  }

  // Opens a node whose content is a sequence: a tuple's items, or a mapping's keys and values.
  Writer& begin_items(std::string_view tag) { return chain(begin_node(tag).begin_array()); }
  Writer& end_items() { return chain(end_array()).end_node(); }

  // Opens an object that takes the members of all ranks when their states are merged.
  Writer& begin_union() { return chain(begin_node(union_key).begin_object()); }
  Writer& end_union() { return chain(end_object()).end_node(); }

private:
  Writer& chain(const json::Writer& /*itself*/) { return *this; }
};

// Returns the size of an empty node from begin_items() or text_node().
constexpr std::uint64_t empty_node_bytes(std::string_view tag) {
  return tag.size() + std::string_view(R"({"":[]})").size();
}

} // namespace dscheckpoint::state

#include "store/s3/xml.hpp"

#include "base/text.hpp"

#include <expat.h>

#include <algorithm>
#include <climits>
#include <memory>

namespace dscheckpoint::store::s3 {
namespace {

constexpr std::size_t deepest_element = 8;

struct Tree {
  XML_Parser parser;
  std::vector<Element> open{1}; // the first holds the root
  bool failed = false;

  // No exception may pass through Expat.
  template <class Change> static void change(void* tree, Change change) {
    Tree& self = *static_cast<Tree*>(tree);
    try {
      if (!self.failed) change(self.open);
      self.failed = self.failed || self.open.size() > deepest_element;
    } catch (const std::bad_alloc&) {
      self.failed = true;
    }
    if (self.failed) XML_StopParser(self.parser, XML_FALSE);
  }
};

} // namespace

std::string Element::of(std::string_view child) const {
  const auto found = std::ranges::find(children, child, &Element::name);
  return found == children.end() ? "" : found->content;
}

std::optional<Element> parse_xml(std::string_view source) {
  // A server keeps a long request alive with white space, even before the declaration.
  source.remove_prefix(std::min(source.find_first_not_of(" \r\n\t"), source.size()));
  const std::unique_ptr<XML_ParserStruct, decltype(&XML_ParserFree)> parser(
      XML_ParserCreate(nullptr), XML_ParserFree);
  if (!parser) throw std::bad_alloc();
  Tree tree{parser.get()};
  XML_SetUserData(parser.get(), &tree);
  XML_SetElementHandler(
      parser.get(),
      [](void* self, const char* name, const char** /*attributes*/) {
        Tree::change(self, [&](auto& open) { open.push_back({name}); });
      },
      [](void* self, const char* /*name*/) {
        Tree::change(self, [](auto& open) {
          open[open.size() - 2].children.push_back(std::move(open.back()));
          open.pop_back();
        });
      });
  XML_SetCharacterDataHandler(parser.get(), [](void* self, const char* content, int size) {
    Tree::change(self, [&](auto& open) { open.back().content.append(content, size); });
  });
  if (source.size() > INT_MAX ||
      XML_Parse(parser.get(), source.data(), static_cast<int>(source.size()), 1) != XML_STATUS_OK) {
    return std::nullopt;
  }
  return std::move(tree.open.front().children.front());
}

std::string escape_xml(std::string_view content) {
  std::string out;
  for (const char each : content) {
    out +=
        each == '<' || each == '>' || each == '&' ? text("&#{};", int{each}) : std::string(1, each);
  }
  return out;
}

} // namespace dscheckpoint::store::s3

// The XML of S3's replies, through Expat.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace dscheckpoint::store::s3 {

struct Element {
  std::string name;
  std::string content;
  std::vector<Element> children;

  [[nodiscard]] std::string of(std::string_view child) const; // its content; empty if there is none
};

std::optional<Element> parse_xml(std::string_view source); // none if it is malformed or too deep
std::string escape_xml(std::string_view content);

} // namespace dscheckpoint::store::s3

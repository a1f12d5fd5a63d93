// Any bytes as text in a page: in an element, or in a quoted attribute.
#pragma once

#include "base/text.hpp"

namespace dscheckpoint::cli {

inline std::string html_text(std::string_view plain) {
  std::string out;
  for (const char letter : printable(plain)) {
    const bool is_markup = std::string_view("&<>\"'").find(letter) != std::string_view::npos;
    out += is_markup ? text("&#{};", static_cast<int>(letter)) : std::string(1, letter);
  }
  return out;
}

} // namespace dscheckpoint::cli

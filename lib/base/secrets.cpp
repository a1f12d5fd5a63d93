#include "base/secrets.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <vector>

namespace dscheckpoint {
namespace {

constexpr std::string_view secret_mask = "***";
constexpr std::size_t not_found = std::string_view::npos;

std::string in_lower_case(std::string_view word) {
  std::string out(word);
  for (char& letter : out) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  return out;
}

bool is_secret_parameter(std::string_view spelling) {
  constexpr std::array words{"signature",  "token",     "secret",     "password",
                             "credential", "accesskey", "access_key", "api_key"};
  const std::string name = in_lower_case(spelling);
  return name == "sig" ||
         std::ranges::any_of(words, [&](const char* word) { return name.find(word) != not_found; });
}

// The values of the secret parameters in the query of `url`, in their order.
std::vector<std::string_view> secret_values(std::string_view url) {
  std::vector<std::string_view> values;
  for (std::size_t start = url.find('?'); start != not_found;) {
    const std::size_t end = url.find('&', start + 1);
    const std::string_view parameter = url.substr(start + 1, end - start - 1);
    const std::size_t equals = parameter.find('=');
    if (equals != not_found && is_secret_parameter(parameter.substr(0, equals))) {
      values.push_back(parameter.substr(equals + 1));
    }
    start = end;
  }
  return values;
}

// The length of the user and password with which `address` starts. People paste passwords without
// escaping them, and an AWS secret often holds a slash, so the last `@` counts.
std::size_t user_info_length(std::string_view scheme, std::string_view address) {
  const std::string_view authority = address.substr(0, address.find('/'));
  const std::size_t colon = authority.rfind(':');
  if (colon == not_found) {
    const std::size_t at = authority.rfind('@');
    return at == not_found || scheme.ends_with("ssh") ? 0 : at; // elsewhere it may be a token
  }
  const bool has_port = scheme.starts_with("http") &&
                        authority.find_first_not_of("0123456789", colon + 1) == not_found;
  const std::size_t at = (has_port ? authority : address).rfind('@');
  return at == not_found ? 0 : at;
}

void append_masked(std::string& out, std::string_view scheme, std::string_view address) {
  if (const std::size_t length = user_info_length(scheme, address); length > 0) {
    out += secret_mask;
    address.remove_prefix(length);
  }
  const char* copied = address.data();
  for (const std::string_view value : secret_values(address)) {
    out.append(copied, value.data()).append(secret_mask);
    copied = value.data() + value.size();
  }
  out.append(copied, address.data() + address.size());
}

} // namespace

std::string hide_secrets(std::string_view text) {
  const auto is_of_scheme = [](unsigned char each) {
    return std::isalnum(each) != 0 || each == '+';
  };
  std::string out;
  std::size_t copied = 0;
  for (std::size_t colon = text.find(":/"); colon != not_found;
       colon = text.find(":/", std::max(colon + 1, copied))) {
    std::size_t start = colon;
    while (start > copied && is_of_scheme(static_cast<unsigned char>(text[start - 1]))) --start;
    const bool has_both_slashes = text.substr(colon).starts_with("://");
    const bool starts_word =
        start == 0 || std::string_view(" ='\"").find(text[start - 1]) != not_found;
    if (colon - start < 2 || !(has_both_slashes || starts_word)) continue; // C:/ is a drive
    const std::size_t begin = colon + (has_both_slashes ? 3 : 2);
    const std::string scheme = in_lower_case(text.substr(start, colon - start));
    std::size_t end = std::min(text.find_first_of(" \t\n", begin), text.size());
    // A path that the user typed may have a space in its password.
    const std::string_view word = text.substr(begin, end - begin);
    if (start == 0 && word.find('@') == not_found && word.find('/') == not_found) {
      const std::size_t at = text.find('@', end);
      if (at != not_found) end = std::min(text.find_first_of(" \t\n", at), text.size());
    }
    out += text.substr(copied, begin - copied);
    append_masked(out, scheme, text.substr(begin, end - begin));
    copied = end;
  }
  return out.append(text.substr(copied));
}

bool has_secret_query(std::string_view url) { return !secret_values(url).empty(); }

} // namespace dscheckpoint

// These files follow Python's configparser, and no INI library for C does. inih comes closest. It
// takes the second of two indented settings for a continuation of the first, and cuts a section's
// name at 49 bytes. Except in Debian's patched build, it also cuts a line at 200 bytes, which is
// less than a session token, and takes " ;" in a credential_process for a comment.
#include "store/s3/profiles.hpp"

#include "aio/file.hpp"
#include "aio/location.hpp"
#include "aio/paths.hpp"
#include "base/failure.hpp"
#include "store/bucket/bucket.hpp"
#include "store/s3/encodings.hpp"

#include <sstream>

namespace dscheckpoint::store::s3 {
namespace {

std::string read_if_present(const aio::Path& path) {
  constexpr std::uint64_t most_bytes = 16 << 20;
  aio::Context context({});
  const auto file = aio::File::open_if_present(context, path, aio::Access::read);
  if (!file) return {};
  check_limit("the size of an AWS settings file", file->status().size_bytes, most_bytes);
  std::string content(file->status().size_bytes, '\0');
  file->read(0, std::as_writable_bytes(std::span(content)));
  return std::string(without_byte_order_mark(content));
}

// Turns `profile  "my lab"` into `profile my lab`.
std::string section_name(const std::string& heading) {
  const std::size_t space = heading.find_first_of(" \t");
  const std::string kind = heading.substr(0, space);
  if (space == heading.npos || (kind != "profile" && kind != "services")) return heading;
  std::string name = trimmed(heading.substr(space));
  const bool is_quoted = name.size() > 1 && name.front() == name.back() &&
                         (name.front() == '"' || name.front() == '\'');
  return kind + " " + (is_quoted ? name.substr(1, name.size() - 2) : name);
}

// A line that is indented further than the setting before it continues that setting. If the
// setting's own line has no value, such lines are nested settings.
class AwsFileParser {
public:
  // Returns false if the line is malformed.
  bool take(const std::string& raw) {
    const std::string line = trimmed(raw);
    if (line.empty() || line[0] == '#' || line[0] == ';') return true;
    const std::size_t indent = raw.find(line[0]);
    if (!name_.empty() && indent > indent_) return continue_setting(line);
    indent_ = indent;
    name_.clear();
    if (const std::size_t end = line.rfind(']'); line[0] == '[' && end != line.npos) {
      section_ = &sections_[section_name(trimmed(line.substr(1, end - 1)))];
      return true;
    }
    const std::size_t separator = line.find_first_of("=:");
    if (section_ == nullptr || separator == line.npos || separator == 0) return false;
    name_ = lower_case(trimmed(line.substr(0, separator)));
    (*section_)[name_] = trimmed(line.substr(separator + 1));
    return true;
  }

  Sections finish() {
    const Profile inherited = sections_["DEFAULT"];
    for (auto& [name, profile] : sections_) profile.insert(inherited.begin(), inherited.end());
    return std::move(sections_);
  }

private:
  bool continue_setting(const std::string& line) {
    if (std::string& value = (*section_)[name_]; !value.empty()) {
      value += '\n' + line;
      return true;
    }
    const std::size_t equals = line.find('=');
    if (equals == line.npos) return false;
    (*section_)[name_ + "." + trimmed(line.substr(0, equals))] = trimmed(line.substr(equals + 1));
    return true;
  }

  Sections sections_;
  Profile* section_ = nullptr;
  std::string name_; // of the section's latest setting
  std::size_t indent_ = 0;
};

} // namespace

Sections read_aws_file(const char* override_name, const char* usual) {
  const std::string named = bucket::variable(override_name);
  const aio::Path home = named.empty() ? aio::home_folder("") : aio::Path();
  if (named.empty() && home.empty()) return {};
  const aio::Path path = named.empty() ? home / usual : aio::locate(from_utf8(named));
  std::istringstream lines(read_if_present(path));
  AwsFileParser parser;
  std::size_t number = 1;
  for (std::string line; std::getline(lines, line); ++number) {
    if (parser.take(line)) continue;
    throw Error(Fault{.cause = text("line {} is neither a [section] nor a setting in one", number),
                      .path = to_utf8(path),
                      .advice = "Write the line as NAME = VALUE, or remove it"});
  }
  return parser.finish();
}

std::string value_in(const Profile& profile, const std::string& name) {
  const auto found = profile.find(name);
  return found == profile.end() ? "" : found->second;
}

} // namespace dscheckpoint::store::s3

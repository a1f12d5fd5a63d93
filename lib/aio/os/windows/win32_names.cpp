// Paths and names as Windows spells them.
#include "aio/os/windows/win32.hpp"
#include "aio/paths.hpp"
#include "aio/system.hpp"
#include "base/failure.hpp"

#include <algorithm>

namespace dscheckpoint::aio {
namespace {

constexpr std::wstring_view verbatim_prefix = LR"(\\?\)";
constexpr std::wstring_view verbatim_share_prefix = LR"(\\?\UNC\)";
constexpr std::wstring_view device_prefix = LR"(\\.\)";

// A path cut into its start and its names.
struct Spelling {
  std::wstring start; // \\server\share\, \\?\C:\, C:\, C:, \ or nothing
  std::vector<std::wstring> names;

  explicit Spelling(std::wstring path) {
    std::ranges::replace(path, L'/', L'\\');
    const auto after_names = [&](std::size_t at, int count) {
      while (count-- > 0) at = std::min(path.find(L'\\', at), path.size() - 1) + 1;
      return at;
    };
    std::size_t at = 0;
    if (path.starts_with(verbatim_share_prefix)) {
      at = after_names(verbatim_share_prefix.size(), 2);
    } else if (path.starts_with(LR"(\\)")) {
      at = after_names(2, 2); // which also covers \\?\C:
    } else {
      const bool has_drive = path.size() >= 2 && path[1] == L':';
      at = has_drive ? 2 : 0;
      if (at < path.size() && path[at] == L'\\') ++at;
    }
    start = path.substr(0, at);
    if (is_network_or_verbatim() && !start.ends_with(L'\\')) start += L'\\';
    while (at < path.size()) {
      const std::size_t end = std::min(path.find(L'\\', at), path.size());
      if (end > at) names.push_back(path.substr(at, end - at));
      at = end + 1;
    }
  }

  [[nodiscard]] bool is_network_or_verbatim() const { return start.starts_with(LR"(\\)"); }
  [[nodiscard]] bool is_absolute() const { return is_network_or_verbatim() || start.size() == 3; }
};

// The folder that a start such as "", "\" or "C:" stands for now. Empty if there is no telling.
std::wstring current_folder(const std::wstring& start) {
  const std::wstring here = start + L'.';
  for (std::wstring out(MAX_PATH, L'\0');;) {
    const DWORD size =
        ::GetFullPathNameW(here.c_str(), static_cast<DWORD>(out.size()), out.data(), nullptr);
    const bool whole = size < out.size();
    out.resize(size);
    if (whole) return out;
  }
}

// Resolves "." and ".." as Win32 does, by the spelling alone. GetFullPathNameW would also cut dots
// and spaces off names, and so mistake one file of a listing for another.
std::wstring resolved(const Path& path) {
  Spelling spelling(path.native());
  if (!spelling.is_absolute()) {
    Spelling base(current_folder(spelling.start));
    if (!base.is_absolute()) return path.native();
    base.names.insert(base.names.end(), spelling.names.begin(), spelling.names.end());
    spelling = std::move(base);
  }
  std::vector<std::wstring_view> kept;
  for (const std::wstring& name : spelling.names) {
    if (name != L".." && name != L".") kept.emplace_back(name);
    if (name == L".." && !kept.empty()) kept.pop_back();
  }
  std::wstring out = spelling.start;
  for (const std::wstring_view name : kept) (out += name) += L'\\';
  if (!kept.empty()) out.pop_back();
  return out;
}

bool is_device_name(std::string_view name) {
  std::string stem = name_key(name.substr(0, name.find('.')));
  stem.erase(stem.find_last_not_of(' ') + 1);
  if (stem.starts_with("COM") || stem.starts_with("LPT")) {
    const std::string number = stem.substr(3);
    const bool is_digit = number.size() == 1 && number[0] >= '0' && number[0] <= '9';
    return is_digit || number == "\xC2\xB9" || number == "\xC2\xB2" || number == "\xC2\xB3"; // ¹²³
  }
  return stem == "CON" || stem == "PRN" || stem == "AUX" || stem == "NUL" || stem == "CONIN$" ||
         stem == "CONOUT$";
}

} // namespace

std::wstring win32::widen(std::string_view value) {
  std::wstring out(value.size(), L'\0');
  const auto size = static_cast<int>(value.size());
  out.resize(::MultiByteToWideChar(CP_UTF8, 0, value.data(), size, out.data(), size));
  return out;
}

std::string win32::narrow(std::wstring_view value) {
  std::string out(3 * value.size(), '\0');
  out.resize(::WideCharToMultiByte(CP_UTF8, 0, value.data(), static_cast<int>(value.size()),
                                   out.data(), static_cast<int>(out.size()), nullptr, nullptr));
  return out;
}

std::wstring win32::native_path(const Path& path) {
  std::wstring full = resolved(path);
  if (full.starts_with(verbatim_prefix) || full.starts_with(device_prefix)) {
    return full.replace(0, verbatim_prefix.size(), verbatim_prefix);
  }
  if (full.starts_with(LR"(\\)")) return full.replace(0, 2, verbatim_share_prefix);
  return full.insert(0, verbatim_prefix);
}

Path absolute_path(const Path& path) { return resolved(path); }

Path home_folder(const std::string& user) {
  return win32::widen(user.empty() ? environment("USERPROFILE") : "");
}

bool is_root(const Path& path) { return Spelling(path.native()).names.empty(); }

std::string spelling_problem(const Path& path) {
  const std::string shown = win32::narrow(path.native());
  if (win32::widen(shown) != path.native()) {
    return text("the path {} is not valid Unicode", quote(shown));
  }
  if (path.native().starts_with(verbatim_prefix)) return {}; // which says that it is meant
  for (const std::wstring& wide : Spelling(path.native()).names) {
    const std::string name = win32::narrow(wide);
    const std::string problem = name == "." || name == ".." ? "" : name_problem(name);
    if (problem.empty()) continue;
    return text("the path {} has the name {}, and {}", quote(shown), quote(name), problem);
  }
  return {};
}

std::string name_problem(std::string_view name) {
  for (const char character : name) {
    if (character == '\0') return "it holds a NUL character";
    if (static_cast<unsigned char>(character) < 0x20 ||
        std::string_view(R"(<>:"/\|?*)").find(character) != std::string_view::npos) {
      return text("Windows allows no {} in a name", quote({&character, 1}));
    }
  }
  if (name.ends_with('.') || name.ends_with(' ')) {
    return "Windows drops a dot or a space at the end of a name";
  }
  if (is_device_name(name)) return "Windows reserves that name for a device";
  return win32::widen(name).size() > 255 ? "it is longer than 255 characters" : "";
}

std::string name_key(std::string_view path) {
  const std::wstring wide = win32::widen(path);
  std::wstring upper = wide;
  const auto size = static_cast<int>(wide.size());
  // Without LCMAP_LINGUISTIC_CASING, these are the file system's rules.
  const int mapped = ::LCMapStringEx(LOCALE_NAME_INVARIANT, LCMAP_UPPERCASE, wide.data(), size,
                                     upper.data(), size, nullptr, nullptr, 0);
  return win32::narrow(mapped == size ? upper : wide);
}

} // namespace dscheckpoint::aio

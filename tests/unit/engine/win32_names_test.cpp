// Paths and names as Windows spells them. No path here with a server in it is ever opened.
#include "aio/paths.hpp"
#include "aio/system.hpp"
#include "unit/common.hpp"
#include "unit/win32_detour.hpp"

namespace dscheckpoint::testing {

TEST_CASE("every kind of path gets its verbatim form", "[win32]") {
  const auto native = [](const char* path) {
    return aio::win32::narrow(aio::win32::native_path(path));
  };
  CHECK(native("C:/a//b/./c/../d/") == R"(\\?\C:\a\b\d)");
  CHECK(native(R"(C:\..)") == R"(\\?\C:\)");
  CHECK(native(R"(C:\a.\b )") == R"(\\?\C:\a.\b )");
  CHECK(native(R"(\\server\share)") == R"(\\?\UNC\server\share\)");
  CHECK(native("//server/share/../a") == R"(\\?\UNC\server\share\a)");
  CHECK(native(R"(\\?\C:\a/b)") == R"(\\?\C:\a\b)");
  CHECK(native(R"(\\.\C:\a)") == R"(\\?\C:\a)");
  CHECK(native(R"(\\?\UNC\server\share\a\..\..)") == R"(\\?\UNC\server\share\)");

  const fs::path here = fs::current_path();
  const fs::path drive = here.root_name();
  CHECK(aio::absolute_path("a").native() == (here / "a").native());
  CHECK(aio::absolute_path(drive.native() + L"a").native() == (here / "a").native());
  CHECK(aio::absolute_path("/a").native() == drive.native() + LR"(\a)");
  CHECK(aio::absolute_path(R"(\\server\share\a)").native() == LR"(\\server\share\a)");
}

TEST_CASE("nothing is above a drive or a share", "[win32]") {
  for (const char* root : {"C:", "C:/", "/", R"(\\server\share)", R"(\\server\share\)", R"(\\?\C:)",
                           R"(\\?\UNC\server\share)"}) {
    INFO(root);
    CHECK(aio::is_root(root));
    CHECK_FALSE(aio::is_root(fs::path(root) / "a"));
  }
}

TEST_CASE("a name that Windows cannot hold is told from one that only looks so", "[win32]") {
  for (const char* name :
       {"NUL", "con.txt", "Aux .tar.gz", "com1", "LPT9.bin", "COM\xC2\xB2", "conout$", "a:b",
        "a\\b", "a?", "a*", "<a", "\"", "|", "\n", "a.", "a "}) {
    INFO(name);
    CHECK(aio::name_problem(name) != "");
  }
  for (const char* name : {"null", "console.txt", "com10", "com", "a.nul", ".a", " a", "模型"}) {
    INFO(name);
    CHECK(aio::name_problem(name) == "");
  }
  CHECK(aio::name_problem(aio::win32::narrow(std::wstring(255, L'模'))) == "");
  CHECK(aio::name_problem(std::string(256, 'a')) != "");
  CHECK(aio::name_key("dir/Été") == aio::name_key("DIR/éTÉ"));
  CHECK(aio::name_key("ete") != aio::name_key("été"));
}

TEST_CASE("a destination that Windows would misread is refused", "[win32]") {
  const Scratch scratch;
  Model model;
  model.add_bytes("weight", 10, 1);
  for (const wchar_t* name : {L"NUL", L"step:1", L"run./c", L"half\xD800"}) {
    CHECK(error_of([&] { save(model.contents, scratch / name); }).kind() == ErrorKind::usage);
  }
  CHECK(names_in(scratch.path()).empty());
}

// Wine makes no reparse points, so here a plain folder is given the tag of one.
TEST_CASE("a load follows no junction, but goes into a cloud folder", "[win32]") {
  constexpr DWORD cloud_tag = 0x9000001A;
  const DWORD tag =
      GENERATE_COPY(as<DWORD>{}, IO_REPARSE_TAG_MOUNT_POINT, IO_REPARSE_TAG_SYMLINK, cloud_tag);
  const Scratch scratch;
  fs::create_directories(scratch / "in/sub");
  fs::create_directories(scratch / "out/sub");
  write_file(scratch / "in/sub/file", "bytes");
  save_files({scratch / "in"}, scratch / "c");
  const Detour queries(__imp_GetFileInformationByHandleEx, [&](auto real, HANDLE file, auto subject,
                                                               LPVOID out, DWORD size) {
    const BOOL known = real(file, subject, out, size);
    std::wstring name(1000, L'\0');
    name.resize(GetFinalPathNameByHandleW(file, name.data(), 1000, 0));
    if (!name.ends_with(LR"(\out\sub)")) return known;
    if (subject == FileBasicInfo) {
      static_cast<FILE_BASIC_INFO*>(out)->FileAttributes |= FILE_ATTRIBUTE_REPARSE_POINT;
    }
    if (subject == FileAttributeTagInfo)
      static_cast<FILE_ATTRIBUTE_TAG_INFO*>(out)->ReparseTag = tag;
    return known;
  });
  const auto load = [&] { export_files(scratch / "c", scratch / "out", {.overwrite = true}); };
  if (tag == cloud_tag) {
    load();
  } else {
    CHECK(error_of(load).kind() == ErrorKind::exists);
  }
  CHECK(fs::exists(scratch / "out/sub/file") == (tag == cloud_tag));
}

} // namespace dscheckpoint::testing

// Sizes, globs and error messages, as people type and read them.
#include "unit/common.hpp"

namespace dscheckpoint::testing {

TEST_CASE("sizes are read in powers of 1024, or of 1000 with a plain B", "[options]") {
  CHECK(parse_size("0") == 0);
  CHECK(parse_size("4096") == 4096);
  CHECK(parse_size("4K") == 4096);
  CHECK(parse_size("4m") == 4'194'304);
  CHECK(parse_size("1.5GiB") == 1'610'612'736);
  CHECK(parse_size("5GB") == 5'000'000'000);
  CHECK(parse_size("2 TiB") == 2'199'023'255'552);
  for (const char* wrong : {"", "M", "-1", "1.5", "1e3", "0x10", "4X", "4KK", "1.2.3M", "99999P",
                            "18446744073709551616"}) {
    CAPTURE(wrong);
    CHECK(error_of([&] { parse_size(wrong); }).kind() == ErrorKind::usage);
  }
}

TEST_CASE("globs match whole names, by characters and not by bytes", "[options]") {
  CHECK(matches("*", ""));
  CHECK(matches("h.*.weight", "h.10.attn/q.weight"));
  CHECK_FALSE(matches("h.*.weight", "h.10.weights"));
  CHECK_FALSE(matches("weight", "h.weight"));
  CHECK(matches("h.?", "h.é"));
  CHECK_FALSE(matches("h.??", "h.é"));
  CHECK_FALSE(matches("h.?", "h."));
  CHECK(matches("h.[0-3]", "h.3"));
  CHECK_FALSE(matches("h.[0-3]", "h.4"));
  CHECK(matches("h.[!0-3]", "h.4"));
  CHECK_FALSE(matches("h.[!0-3]", "h.0"));
  CHECK(matches("[α-γ]", "β"));
  CHECK(matches("layers[0]", "layers[0]")); // a name always matches itself
  CHECK(matches("*[", "open["));
  // A matcher that backtracks at every star would never finish this.
  CHECK_FALSE(matches("*a*a*a*a*a*a*a*a*a*a*a*a*b", std::string(2000, 'a')));
}

TEST_CASE("an error's message has all of its facts and no terminal escape", "[options]") {
  const Error error(Fault{.kind = ErrorKind::io,
                          .cause = "No space left",
                          .operation = "write",
                          .path = "run/\x1b[2J.shard",
                          .offset = 8192,
                          .bytes_expected = 1000,
                          .bytes_done = 777,
                          .os_code = 28,
                          .tensors = {"first\nline"},
                          .files = {"config.json"},
                          .advice = "Free some"});
  for (const char* fact : {"No space left", "write", "run/", "8192", "1000", "777", "28", "first",
                           "config.json", "Free some"}) {
    CHECK(mentions(error, fact));
  }
  CHECK_FALSE(mentions(error, "\x1b"));
  CHECK_FALSE(mentions(error, "\n"));
}

TEST_CASE("damage outranks other faults", "[options]") {
  std::vector<Fault> faults;
  for (const ErrorKind kind :
       {ErrorKind::usage, ErrorKind::incomplete, ErrorKind::io, ErrorKind::damaged}) {
    faults.push_back({.kind = kind});
    CHECK(gravest_kind(faults) == kind);
  }
}

} // namespace dscheckpoint::testing

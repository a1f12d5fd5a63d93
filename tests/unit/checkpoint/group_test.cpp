// Groups, with threads for ranks. tests/faults/ranks_test.cpp has their faults.
#include "base/failure.hpp"
#include "format/notes.hpp"
#include "format/state/merge.hpp"
#include "unit/ranks.hpp"

#include <atomic>
#include <cstring>
#include <thread>

namespace dscheckpoint::testing {
namespace {

std::string merged_state(const std::vector<std::string>& states) {
  state::StateMerger merger;
  for (std::uint32_t rank = 0; rank < states.size(); ++rank) merger.add(rank, states[rank]);
  return merger.merged();
}

TEST_CASE("Rank 0's base is compared with memory that the other ranks still hold",
          "[group][concurrent]") {
  const Scratch scratch;
  // It fails a read after the call has returned, when the caller may have freed the memory.
  struct Lent final : Source {
    void read(std::uint64_t offset, std::span<std::byte> out) const override {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      if (returned) throw Error(ErrorKind::usage, "read after its release");
      std::memcpy(out.data(), bytes.data() + offset, out.size());
    }
    std::string bytes;
    std::atomic<bool> returned = false;
  };
  const Failures failures = on_ranks(2, [&](std::uint32_t rank) {
    Manager manager(scratch.path(), {.save = as_rank(rank, 2),
                                     .background = {.staging_bytes = page},
                                     .incremental = rank == 0});
    for (const std::uint64_t step : {1U, 2U}) {
      const auto lent = std::make_shared<Lent>();
      lent->bytes = random_bytes(16 * page, 2 * step + rank);
      manager.save_async(
          step,
          {.tensors = {{std::to_string(rank), DType::u8, {16 * page}, Data(lent, 0, 16 * page)}}});
      lent->returned = true;
    }
    manager.wait();
  });
  check_all_say(failures, "success");
  CHECK(same(load_tensor(Reader(scratch / "step-00000002"), "1", 16 * page),
             random_bytes(16 * page, 5)));
}

TEST_CASE("Only unions take the members of all ranks", "[group]") {
  CHECK(merged_state({"", "[1]", "[ 1 ]", ""}) == "[1]");
  CHECK(merged_state({R"([{"union":{"a":1}}])", R"([{"union":{"b":{"union":{"c":2}},"a":1}}])",
                      R"([{"union":{"b":{"union":{"d":3}}}}])"}) ==
        R"([{"union":{"a":1,"b":{"union":{"c":2,"d":3}}}}])");
  const std::vector<std::vector<std::string>> conflicts{
      {"1", "1.0"},
      {"[1]", "[1,2]"},
      {R"({"a":1})", R"({"b":1})"},
      {R"({"union":{"a":1}})", R"({"union":{"a":"1"}})"},
      {R"({"union":{"union":{"a":1}}})", R"({"union":{"union":{"b":1}}})"}};
  for (const std::vector<std::string>& states : conflicts) {
    CHECK(mentions(error_of([&] { merged_state(states); }), "differs between the ranks"));
  }
}

TEST_CASE("A note carries a fault whole, and no changed byte passes", "[group]") {
  const Fault fault{ErrorKind::exists, "cause", "write", "path", 1, 2, 3, 28, {"t"}, {"f"},
                    "advice"};
  const std::string encoded = format::encode_note({"session", 2, 3, {fault}, "two\nlines"});
  const format::Note note = format::decode_note(encoded);
  CHECK(note.faults.at(0).describe() == fault.describe());
  CHECK(note.faults.at(0).kind == fault.kind);
  CHECK(note.body == "two\nlines");
  for (std::size_t i = 0; i < encoded.size(); ++i) {
    std::string changed = encoded;
    changed[i] = static_cast<char>(changed[i] ^ 1);
    CHECK(error_of([&] { format::decode_note(changed); }).kind() == ErrorKind::damaged);
    CHECK(error_of([&] { format::decode_note(encoded.substr(0, i)); }).kind() ==
          ErrorKind::damaged);
  }
}

TEST_CASE("A long note is compressed", "[group]") {
  for (const std::string& body : {compressible_bytes(50'000, 1), std::string(9 << 20, 'x')}) {
    CHECK(same(format::decode_note(format::encode_note({.body = body})).body, body));
  }
  CHECK(format::encode_note({.body = compressible_bytes(50'000, 1)}).size() < 25'000);
}

TEST_CASE("Ranks save pieces, aliases and files in the background", "[group][concurrent]") {
  const Scratch scratch;
  const Shape shape{6, 1000};
  const std::string whole = random_bytes(12'000, 1);
  const auto failures = on_ranks(3, [&](std::uint32_t rank) {
    Model own;
    own.add_pieces("w", DType::u16, shape, 2, whole,
                   {{{0, 400 * rank}, {6, rank < 2 ? 400U : 200U}}});
    own.contents.aliases.push_back({"tied", "w"});
    if (rank == 2) own.contents.files.push_back({"f", own.keep("head"), {"w"}});
    own.contents.metadata = {{"all", "same"}, {std::to_string(rank), "own"}};
    BackgroundSaver saver;
    const SaveResult result = saver.save(own.contents, scratch / "c", as_rank(rank, 3)).wait();
    if (result.content_bytes != 12'004) throw Error(ErrorKind::usage, "not the whole's size");
  });
  check_all_say(failures, "success");
  const Reader reader(scratch / "c");
  CHECK(same(load_tensor(reader, "tied", whole.size()), whole));
  CHECK(same(load_file(reader, "f", 12'004), "head" + whole));
  CHECK(reader.manifest().metadata.size() == 4);
  CHECK(names_in(scratch / "c") == committed_names(scratch / "c"));
}

TEST_CASE("Ranks that disagree about the group are told so", "[group][concurrent]") {
  const Scratch scratch;
  check_all_say(
      on_ranks(2, [&](std::uint32_t rank) { save({}, scratch / "a", as_rank(rank, 2 + rank)); }),
      "the group has 2 ranks for rank 0, and 3 for rank 1");
  check_all_say(on_ranks(2, [&](std::uint32_t) { save({}, scratch / "b", as_rank(1, 2)); }),
                "two processes have that rank");
  Model model;
  model.add_bytes("w", 10, 1);
  model.contents.tensors[0].replica = Replica{0, 2};
  CHECK(mentions(error_of([&] { save(model.contents, scratch / "c"); }), "no group saves it"));
}

TEST_CASE("A withdrawal waits for nobody, and is heard by a rank that comes later", "[group]") {
  const Scratch scratch;
  const SaveOptions first = as_rank(0, 2);
  as_rank(1, 2).group->withdraw(scratch / "c", {.kind = ErrorKind::io, .cause = "no luck"});
  const Error error = error_of([&] { save({}, scratch / "c", first); });
  CHECK(error.kind() == ErrorKind::io);
  CHECK(mentions(error, "on rank 1: no luck"));
  CHECK(first.group->call_count(scratch / "." / "c" / "") == 1);
  CHECK(names_in(scratch.path()).empty());
}

Failures save_through(const std::shared_ptr<KeyValueStore>& keys, const fs::path& path,
                      std::chrono::milliseconds timeout = std::chrono::seconds(60),
                      std::string_view second_name = "1") {
  return on_ranks(2, [&](std::uint32_t rank) {
    SaveOptions options = small_blocks();
    options.overwrite = true;
    options.group = std::make_shared<Group>(rank, 2, "job", timeout);
    options.group->set_store(keys);
    Model model;
    model.add_bytes(rank == 0 ? "0" : std::string(second_name), 3 * page, rank);
    save(model.contents, path, options);
  });
}

TEST_CASE("Ranks meet in a key-value store, and leave nothing behind", "[group][concurrent]") {
  const Scratch scratch;
  const auto keys = std::make_shared<MemoryKeys>();
  check_all_say(save_through(keys, scratch / "whole"), "success");
  CHECK(Reader(scratch / "whole").manifest().tensors.size() == 2);
  CHECK(keys->size() == 0);

  check_all_say(save_through(keys, scratch / "new" / "clash", std::chrono::seconds(60), "0"),
                "rank");
  CHECK(names_in(scratch.path()).size() == 1);
}

TEST_CASE("No failed request to the key-value store gives a false success", "[group][concurrent]") {
  for (const bool lasting : {false, true}) {
    for (std::uint64_t number = 1;; ++number) {
      CAPTURE(lasting, number);
      const Scratch scratch;
      save({}, scratch / "c");
      const auto keys = std::make_shared<MemoryKeys>(number, lasting);
      const Failures failures = save_through(keys, scratch / "c", std::chrono::milliseconds(200));
      const std::size_t count = Reader(scratch / "c").manifest().tensors.size();
      CHECK((count == 2 || (count == 0 && failures[0] && failures[1])));
      CHECK(verify(scratch / "c").ok());
      if (!keys->has_failed() || number == 100) break;
    }
  }
}

// A null store makes the ranks meet in a folder.
Group group_through(const std::shared_ptr<KeyValueStore>& keys, std::uint32_t rank,
                    std::chrono::milliseconds timeout = std::chrono::seconds(60)) {
  return keys ? Group(rank, 3, keys, timeout) : Group(rank, 3, "job", timeout);
}

TEST_CASE("Ranks gather and broadcast any bytes, and leave nothing behind", "[group][concurrent]") {
  const std::vector<std::string> given{"", std::string("1 \n\0", 4), random_bytes(5000, 1)};
  for (const auto& keys : {std::make_shared<MemoryKeys>(), std::shared_ptr<MemoryKeys>()}) {
    const Scratch scratch;
    std::vector<std::vector<std::string>> gathered(3);
    std::vector<std::string> heard(3);
    std::atomic<int> arrived = 0;
    const Failures failures = on_ranks(3, [&](std::uint32_t rank) {
      Group group = group_through(keys, rank);
      gathered[rank] = group.gather(scratch.path(), [&] { return given[rank]; });
      std::this_thread::sleep_for(std::chrono::milliseconds(20 * rank));
      ++arrived;
      heard[rank] =
          group.broadcast(scratch.path(), [&] { return text("{} {}", rank, arrived.load()); });
    });
    check_all_say(failures, "success");
    CHECK(gathered == std::vector(3, given));
    CHECK(heard == std::vector<std::string>(3, "0 3"));
    CHECK(names_in(scratch.path()).empty());
    if (keys) CHECK(keys->size() == 0);
  }
}

TEST_CASE("Any exception in a gather reaches all ranks, and the next call works",
          "[group][concurrent]") {
  for (const auto& keys : {std::make_shared<MemoryKeys>(), std::shared_ptr<MemoryKeys>()}) {
    const Scratch scratch;
    const Failures failures = on_ranks(3, [&](std::uint32_t rank) {
      Group group = group_through(keys, rank);
      for (std::uint32_t failing = 0; failing < 3; ++failing) {
        try {
          group.gather(scratch.path(), [&] {
            if (rank == failing) throw std::logic_error("no luck");
            return std::string();
          });
          refuse("the gather returned");
        } catch (const std::exception& error) {
          const std::string expected = text("on rank {}: no luck", failing);
          const std::string_view said = error.what();
          if (said.find(rank == failing ? "no luck" : expected) == said.npos) throw;
        }
      }
      group.gather(scratch.path(), [] { return std::string(); });
    });
    check_all_say(failures, "success");
  }
}

TEST_CASE("A gather outlasts its timeout for a slow rank, and names an absent one",
          "[group][concurrent]") {
  const Scratch scratch;
  const auto keys = std::make_shared<MemoryKeys>();
  const std::chrono::milliseconds timeout(1500);
  const Failures failures = on_ranks(3, [&](std::uint32_t rank) {
    Group group = group_through(keys, rank, timeout);
    group.gather(scratch.path(), [&] {
      if (rank == 1) std::this_thread::sleep_for(timeout * 3 / 2);
      return std::string();
    });
    if (rank != 2) group.gather(scratch.path(), [] { return std::string(); });
  });
  check_all_say({failures[0], failures[1]}, "rank 2 did not come");
  CHECK(!failures[2]);
}

TEST_CASE("A new group forms in a store that holds a failed launch's keys", "[group][concurrent]") {
  const Scratch scratch;
  const auto keys = std::make_shared<MemoryKeys>();
  for (const std::uint32_t absent : {0U, 2U}) {
    const Failures failures = on_ranks(3, [&](std::uint32_t rank) {
      if (rank != absent) group_through(keys, rank, std::chrono::milliseconds(400));
    });
    check_all_say({failures[1]}, "Every rank must make the Group");
  }
  REQUIRE(keys->size() > 0);
  const Failures failures = on_ranks(3, [&](std::uint32_t rank) {
    for (int launch = 0; launch < 3; ++launch) {
      const auto got =
          group_through(keys, rank).gather(scratch.path(), [&] { return text("{}", launch); });
      if (got != std::vector(3, text("{}", launch))) refuse("two launches have mixed");
    }
  });
  check_all_say(failures, "success");
}

TEST_CASE("No failed request to the key-value store gives a gather a wrong result",
          "[group][concurrent]") {
  const Scratch scratch;
  for (std::uint64_t number = 1; number < 120; number += 7) {
    const auto keys = std::make_shared<MemoryKeys>(number, number % 2 == 0);
    std::atomic<bool> is_wrong = false;
    on_ranks(3, [&](std::uint32_t rank) {
      const auto got =
          group_through(keys, rank, std::chrono::milliseconds(150)).gather(scratch.path(), [&] {
            return std::to_string(rank);
          });
      if (got != std::vector<std::string>{"0", "1", "2"}) is_wrong = true;
    });
    CHECK(!is_wrong);
  }
}

TEST_CASE("A rank's cancelled wait fails the others", "[group][concurrent]") {
  const Scratch scratch;
  const auto failures = on_ranks(2, [&](std::uint32_t rank) {
    SaveOptions options = as_rank(rank, 3);
    options.io.on_progress = [rank](const Progress&) {
      if (rank == 1) throw Error(ErrorKind::interrupted, "stop");
    };
    save({}, scratch / "c", options);
  });
  check_all_say(failures, "stop");
}

TEST_CASE("A call that throws an earlier failure still makes its save", "[group][concurrent]") {
  const Scratch scratch;
  const auto failures = on_ranks(2, [&](std::uint32_t rank) {
    Manager run(scratch.path(), {.save = as_rank(rank, 2)});
    const PendingSave doomed = run.save_async(1, {.state = std::to_string(rank)});
    if (rank == 0) {
      try {
        doomed.wait();
      } catch (const Error&) {} // only this rank has noticed
    }
    run.save(2, {});
  });
  CHECK(!failures[0]);
  check_all_say({failures[1]}, "an earlier background save failed");
  const std::vector<StepInfo> steps = list_run(scratch.path());
  REQUIRE(steps.size() == 1);
  CHECK((steps[0].step == 2 && steps[0].status == StepStatus::complete));
}

TEST_CASE("Garbage collection removes a forsaken meeting, and only our files in it", "[group]") {
  const Scratch scratch;
  const fs::path step = scratch / "step-00000001";
  for (const fs::path& path : {scratch.path(), step}) {
    as_rank(1, 2).group->withdraw(path, {.cause = "gone"});
  }
  const fs::path meeting = step / *names_in(step).begin();
  write_file(meeting / "notes.txt", "mine");
  CHECK(collect_garbage(scratch.path(), true).files.size() == 2);
  CHECK(names_in(scratch.path()).size() == 2);
  CHECK(collect_garbage(scratch.path(), false).files.size() == 1);
  CHECK(names_in(scratch.path()) == Names{"step-00000001"});
  CHECK(names_in(meeting) == Names{"notes.txt"});
}

} // namespace
} // namespace dscheckpoint::testing

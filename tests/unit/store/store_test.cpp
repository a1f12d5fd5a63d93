// The contract of lib/store/store.hpp, for every store.
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "format/shard.hpp"
#include "store/manifest.hpp"
#include "store/saves.hpp"
#include "unit/store_fixture.hpp"

#include <cstring>
#include <future>

namespace dscheckpoint::testing {
namespace {

// Adds an object of one page, and returns its name.
std::string add_shard(store::Transaction& transaction, std::uint64_t number = 0) {
  std::string name = format::shard_name(transaction.id(), number);
  std::string header(page, '\0');
  format::encode_shard_header(transaction.id(), span_of(header));
  const auto out = transaction.create(name, {});
  out->append(bytes_of(header));
  out->finish();
  return name;
}

void stage_empty(store::Transaction& transaction) {
  Manifest manifest;
  manifest.id = transaction.id();
  transaction.stage(format::encode_manifest(manifest), true);
}

std::string commit_one(store::Commits& commits, bool overwrite = false) {
  const auto transaction = commits.begin({}, overwrite);
  std::string name = add_shard(*transaction);
  stage_empty(*transaction);
  transaction->commit(overwrite);
  return name;
}

store::Call rank_of_two(std::uint32_t rank) {
  return {rank, 2, std::chrono::milliseconds(80), std::string(format::id_digits, 'a')};
}

TEST_CASE("An object is read back in any range, and never past its end", "[store]") {
  StoreFixture at(EACH_STORE());
  CHECK(at.place->presence() == store::Presence::absent);
  CHECK(at.place->open("b", {}) == nullptr);
  CHECK(!at.place->status("b"));
  at.put("b", "0123456789");
  at.put("a", "");
  CHECK(at.place->presence() == store::Presence::present);
  CHECK(at.place->list() == std::vector<std::string>{"a", "b"});
  CHECK(store::open(at.context, at.root)->list() == std::vector<std::string>{"checkpoint"});

  const auto object = at.place->open("b", {.from_storage = true});
  CHECK(object->status().size_bytes == 10);
  CHECK(object->path() == at.path / "b");
  std::string part(3, '-');
  object->read(7, span_of(part));
  CHECK(part == "789");
  CHECK(error_of([&] { object->read(8, span_of(part)); }).kind() == ErrorKind::damaged);
  CHECK(at.get("a").empty());
}

TEST_CASE("The sizes of few and of many objects are those of each", "[store]") {
  StoreFixture at(EACH_STORE());
  std::vector<std::string> names{"missing"};
  std::vector<std::optional<std::uint64_t>> sizes{std::nullopt};
  for (std::size_t size = 0; size < 8; ++size) {
    at.put(names.emplace_back(std::to_string(9 - size)), std::string(size, 'x'));
    sizes.emplace_back(size);
    CHECK(at.place->sizes(names) == sizes);
  }
}

TEST_CASE("A draft replaces an object only when it is told to", "[store]") {
  const StoreFixture at(EACH_STORE());
  at.put("name", "old");
  at.put("new", "new");
  const auto before = at.place->status("name");
  CHECK(error_of([&] { at.place->promote("new", "name", false); }).kind() == ErrorKind::exists);
  CHECK(at.get("name") == "old");
  at.place->promote("new", "name", true);
  at.place->persist();
  CHECK(at.get("name") == "new");
  CHECK(at.place->status("name") != before);
  CHECK(at.names() == Names{"name"});
  at.place->remove("name");
  CHECK(at.names().empty());
}

TEST_CASE("Appends from several threads tile an object", "[store][concurrent]") {
  const StoreFixture at(EACH_STORE());
  const auto transaction = at.commits->begin({}, false);
  const std::string name = format::shard_name(transaction->id(), 0);
  const unsigned depth = GENERATE(0U, 1U, 4U);
  const auto out = transaction->create(name, {true, 10'000 * page, false, depth});
  using Placed = std::map<std::uint64_t, std::string>;
  const auto append = [&](std::uint64_t seed) {
    Placed placed;
    for (std::uint64_t i = 0; i < 12; ++i) {
      const std::string block = random_bytes((1 + i % 3 * 100) * page, seed + i);
      out->append(bytes_of(block), [&](std::uint64_t offset) { placed[offset] = block; });
    }
    const std::string large = random_bytes(900 * page, seed);
    placed[out->append(bytes_of(large))] = large;
    return placed;
  };
  auto other = std::async(std::launch::async, append, 100);
  Placed placed = append(200);
  placed.merge(other.get());
  out->finish();
  CHECK(placed.size() == 26);

  std::string whole;
  for (const auto& [offset, block] : placed) {
    CHECK(offset == whole.size());
    whole += block;
  }
  CHECK(same(at.get(name), whole));

  const auto object = at.place->open(name, {.bulk = true});
  const auto channel = at.place->make_channel(2, page);
  std::string second_page;
  std::optional<Fault> past_end;
  channel->read(object, page, channel->acquire(), [&](const auto& outcome) {
    second_page.assign(reinterpret_cast<const char*>(outcome.bytes.data()), outcome.bytes.size());
  });
  CHECK(second_page.empty()); // a callback runs only inside a later call
  channel->read(object, whole.size(), channel->acquire(),
                [&](const auto& outcome) { past_end = outcome.fault; });
  channel->drain();
  CHECK(same(second_page, whole.substr(page, page)));
  CHECK(past_end.value().kind == ErrorKind::damaged);
}

TEST_CASE("A transaction shows no checkpoint before its commit, and else leaves nothing",
          "[store]") {
  StoreFixture at(EACH_STORE());
  {
    const auto transaction = at.commits->begin({}, false);
    CHECK(store::has_check_digits(transaction->id()));
    add_shard(*transaction);
    stage_empty(*transaction);
    CHECK(!store::read_stamp(at.context, at.path));
    store::Collection collection;
    at.commits->collect_saves(collection);
    CHECK(collection.garbage.files.empty());
    const std::vector<store::SaveTrace> saves = at.commits->saves();
    REQUIRE(saves.size() == 1);
    CHECK((saves[0].id == transaction->id() && saves[0].running && !saves[0].committed));
  }
  CHECK(at.place->presence() == store::Presence::absent);

  const std::string shard = commit_one(*at.commits);
  CHECK(at.names() == Names{"manifest.json", shard});
  CHECK(shard.starts_with(store::open_stored(at.context, at.path).manifest.id));
  CHECK(at.commits->saves().at(0).committed);
}

TEST_CASE("Of two first saves one commits, and an overwrite clears away the old one", "[store]") {
  StoreFixture at(EACH_STORE());
  auto loser = at.commits->begin({}, false);
  add_shard(*loser);
  stage_empty(*loser);
  const std::string first = commit_one(*at.commits);
  CHECK(error_of([&] { loser->commit(false); }).kind() == ErrorKind::exists);
  loser.reset();
  CHECK(at.names() == Names{"manifest.json", first});
  CHECK(error_of([&] { at.commits->begin({}, false); }).kind() == ErrorKind::exists);

  at.put("notes.txt", "mine");
  const auto version = store::read_stamp(at.context, at.path);
  const std::string second = commit_one(*at.commits, true);
  CHECK(at.names() == Names{"manifest.json", second, "notes.txt"});
  CHECK(store::read_stamp(at.context, at.path) != version);

  at.commits->delete_checkpoint();
  CHECK(at.names() == Names{"notes.txt"});
}

TEST_CASE("An abandoned save is listed by a dry run, and then collected", "[store]") {
  const StoreFixture at(EACH_STORE());
  const std::string kept = commit_one(*at.commits);
  const std::string id = store::new_id();
  at.put(format::marker_name(id, format::Role::pending), "");
  at.put(format::shard_name(id, 0), at.get(kept));
  for (const bool dry_run : {true, false}) {
    store::Collection collection{dry_run};
    at.commits->collect_saves(collection);
    CHECK(collection.garbage.files.size() == 2);
    CHECK(collection.garbage.size_bytes == page);
    CHECK(at.names().size() == (dry_run ? 4 : 2));
  }
  CHECK(at.names() == Names{"manifest.json", kept});
}

TEST_CASE("A save whose marker has been taken away cannot commit", "[store]") {
  StoreFixture at(EACH_STORE());
  const auto transaction = at.commits->begin({}, false);
  stage_empty(*transaction);
  at.place->promote(format::marker_name(transaction->id(), format::Role::pending), "taken", true);
  CHECK(error_of([&] { transaction->commit(false); }).kind() == ErrorKind::io);
  CHECK(!store::read_stamp(at.context, at.path));
}

TEST_CASE("A clone outlasts its original", "[store]") {
  StoreFixture at(EACH_STORE());
  const auto base = store::commits(at.context, at.root / "base");
  const std::string original = commit_one(*base);
  const std::string content =
      store::open(at.context, at.root / "base")->open(original, {})->read_start(page);
  const auto transaction = at.commits->begin({}, false);
  const std::string name = format::shard_name(transaction->id(), 0);
  const std::string unwanted = format::shard_name(transaction->id(), 1);
  CHECK(!transaction->clone(at.root / "base" / "missing", unwanted));
  CHECK(!at.context.statistics().fallbacks.empty());
  REQUIRE(transaction->clone(at.root / "base" / original, name));
  REQUIRE(transaction->clone(at.root / "base" / original, unwanted));
  transaction->discard(unwanted);
  stage_empty(*transaction);
  transaction->commit(false);
  base->delete_checkpoint();
  CHECK(store::open(at.context, at.root / "base")->presence() == store::Presence::absent);
  CHECK(at.names() == Names{"manifest.json", name});
  CHECK(same(at.get(name), content));
}

TEST_CASE("What a rank hands over is committed or removed with rank 0's", "[store]") {
  const StoreFixture at(EACH_STORE());
  const bool commits = GENERATE(true, false);
  auto leader = at.commits->begin(rank_of_two(0), false);
  add_shard(*at.commits->join(rank_of_two(1), leader->id()), 3); // and not handed over
  auto follower = at.commits->join(rank_of_two(1), leader->id());
  const std::string handed = add_shard(*follower, 1);
  follower->persist();
  follower->hand_over();
  follower.reset();
  stage_empty(*leader);
  if (commits) leader->commit(false);
  leader.reset();
  CHECK(at.place->status(handed).has_value() == commits);
  store::Collection collection;
  at.commits->collect_saves(collection);
  CHECK(at.names() == (commits ? Names{"manifest.json", handed} : Names{}));
}

TEST_CASE("A note board keeps notes and heartbeats until the last rank leaves",
          "[store][concurrent]") {
  using Slot = store::NoteBoard::Slot;
  const StoreFixture at(EACH_STORE());
  const auto first = at.commits->make_board(rank_of_two(0));
  const auto second = at.commits->make_board(rank_of_two(1));
  REQUIRE(first->enter());
  CHECK(!first->heartbeat(1));
  REQUIRE(second->enter());
  CHECK(!at.commits->make_board(rank_of_two(1))->enter());
  const std::uint64_t beat = first->heartbeat(1).value();
  for (unsigned tries = 0; tries < 6000 && first->heartbeat(1) == beat; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  CHECK(first->heartbeat(1).value() != beat);

  first->draft({.body = "why?"});
  first->post({Slot::broadcast, 1});
  CHECK(second->list(0).value().question_count == 1);
  CHECK(second->read({Slot::broadcast, 1}, 0).value().body == "why?");
  second->draft({.rank = 1, .body = "because"});
  second->post({Slot::report, 1});
  CHECK(first->list(0).value().reported.empty());
  CHECK(first->list(1).value().reported == std::vector<std::uint32_t>{1});
  CHECK(first->read({Slot::report, 1}, 1).value().body == "because");

  first->draft({.body = "begin"});
  CHECK(!second->list(0).value().has_broadcast);
  CHECK(!second->read({Slot::broadcast}, 0));
  first->post({Slot::broadcast});
  CHECK(second->list(0).value().has_broadcast);
  CHECK(second->read({Slot::broadcast}, 0).value().body == "begin");
  second->draft({.rank = 1, .body = "done"});
  second->post({Slot::report});
  CHECK(first->list(0).value().reported == std::vector<std::uint32_t>{1});
  CHECK(first->read({Slot::report}, 1).value().body == "done");

  first->draft({.body = "late"});
  second->draft({.rank = 1, .body = "early"});
  second->post({Slot::verdict});
  CHECK_THROWS_AS(first->post({Slot::verdict}), Error);
  CHECK(first->list(0).value().has_verdict);
  CHECK(first->read({Slot::verdict}, 0).value().body == "early");

  CHECK(!first->others_have_left());
  second->leave({});
  CHECK(first->others_have_left());
  CHECK(first->list(0).value().left == std::vector<std::uint32_t>{1});
  first->leave({});
  CHECK(!first->list(0));
  CHECK(at.names().empty());
}

} // namespace
} // namespace dscheckpoint::testing

#include <map>

#include <gmock/gmock.h>

#include "launcher/cluster/banners.h"
#include "launcher/cluster/hostfile.h"
#include "launcher/cluster/process.h"
#include "launcher/cluster/slurm.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace lockstep {
namespace {

using ::testing::ElementsAre;
using Hosts = std::vector<Host>;
using Nodes = std::vector<SlurmNode>;

absl::StatusOr<Hosts> Read(absl::string_view text) {
  return ReadHostfile(TempFolder().Write("hosts", text));
}

auto Refused(const std::string& text) {
  return FailsWith(absl::StatusCode::kInvalidArgument, text);
}

TEST(Hostfile, EachExampleSaysWhatItsCommentsDo) {
  std::map<std::string, Hosts> examples;
  for (const auto& file : std::filesystem::directory_iterator(HOSTFILES)) {
    ASSERT_OK_AND_ASSIGN(examples[file.path().filename()], ReadHostfile(file.path()));
  }
  const std::map<std::string, Hosts> expected = {{"one-host", {{"localhost", "", 4}}},
                                                 {"two-hosts", {{"gpu1", "", 4}, {"gpu2", "", 4}}},
                                                 {"mixed",
                                                  {{"gpu1.example.org", "", 4},
                                                   {"gpu2.example.org", "serving", 2},
                                                   {"192.0.2.7", "", 2},
                                                   {"gpu4", "", 2}}}};
  EXPECT_EQ(examples, expected);
}

TEST(Hostfile, ReadsAsPeopleTypeIt) {
  const Hosts expected = {{"a", "", 2}, {"b", "", 1}};
  for (const char* text : {"\uFEFFa slots=2\r\n\r\nb\r\n", "a slots=2\rb", "a\nb\nA\n",
                           "  a\tslots = 2 # two\n// none\nb#one", "a:2\nb:1",
                           "a max-slots=2\nb cpu=1", "a slots=1\nb\na Slots=1 max_slots=2"}) {
    EXPECT_EQ(Read(text).value_or(Hosts()), expected) << text;
  }
  for (const char* list : {"a:2,b", "a,b,a", " a:2, b:1,", "a:2 b c:0"}) {
    EXPECT_EQ(ParseHostList(list).value_or(Hosts()), expected) << list;
  }
}

TEST(Hostfile, AMistakeGetsItsLine) {
  const std::map<std::string, std::string> mistakes = {
      {"b slots=two", "\"two\" is not a number"},
      {"b slots=-1", "\"-1\" is not a number"},
      {"b slots=99999999999", "\"99999999999\" is not a number"},
      {"b slots=", "cannot read"},
      {"b 4", "cannot read"},
      {"b slot=4", "\"slot\" is not slots"},
      {"b:2 slots=2", "the slots are counted twice"},
      {"b slots=4 max_slots=2", "b has 4 slots, but its max_slots is 2"},
      {"b port=22", "give the port of ssh in ~/.ssh/config"},
      {"two@a", "a already has the user one"},
      {"fe80::1", "\"fe80::1\" is not HOST or HOST:SLOTS"},
      {"b,c", "\"b,c\" is not a host name"},
      {"-v", "\"-v\" is not a host name"},
      {"-v@b", "\"-v\" is not a user name"},
      {"b username=-v", "\"-v\" is not a user name"},
      {"$b", "\"$b\" is not a host name"}};
  for (const auto& [line, message] : mistakes) {
    EXPECT_THAT(Read("# Hosts\r\none@a\r\n" + line), Refused("hosts, line 3: " + message));
  }
  EXPECT_THAT(Read("# Hosts\n"), Refused("names no host"));
  EXPECT_THAT(Read({"a\0\n\0", 4}), Refused("save it as UTF-8"));
  EXPECT_THAT(Read(std::string(2 << 20, '\n')), Refused("larger than 1 MiB"));
  EXPECT_THAT(ReadHostfile("/no/such/file"), Refused("/no/such/file"));
  EXPECT_THAT(ParseHostList("a,-v"), Refused("--hosts: \"-v\" is not a host name"));
}

TEST(Slurm, ExpandsNodeLists) {
  ASSERT_OK_AND_ASSIGN(const auto names, ExpandNodeList("g[08-10,7],big,r[1-2]n[3-4]"));
  EXPECT_THAT(names, ElementsAre("g08", "g09", "g10", "g7", "big", "r1n3", "r1n4", "r2n3", "r2n4"));
  for (const char* list : {"", "g[1-", "g[2-1]", "g[a]", "g]1[", "g[0-999999999]"}) {
    EXPECT_THAT(ExpandNodeList(list), Refused("is not a list of nodes")) << list;
  }
}

Nodes Allocation(std::map<std::string, std::string> variables, absl::string_view details = "") {
  variables["SLURM_JOB_NODELIST"] = "n[1-3]";
  const auto environment = [&](const char* name) {
    return variables.contains(name) ? variables[name].c_str() : nullptr;
  };
  return ReadAllocation(environment, details).value();
}

TEST(Slurm, CountsTasksOnlyIfTheyWereAskedFor) {
  EXPECT_EQ(Allocation({{"SLURM_NTASKS", "5"}, {"SLURM_TASKS_PER_NODE", "2(x2),1"}}),
            (Nodes{{"n1", 2}, {"n2", 2}, {"n3", 1}}));
  EXPECT_EQ(Allocation({{"SLURM_TASKS_PER_NODE", "64(x3)"}}), (Nodes{{"n1"}, {"n2"}, {"n3"}}));
}

TEST(Slurm, CountsTheGpusOfEachNode) {
  const Nodes four_each = {{"n1", 1, 4}, {"n2", 1, 4}, {"n3", 1, 4}};
  EXPECT_EQ(Allocation({{"SLURM_GPUS_ON_NODE", "4"}}), four_each);
  EXPECT_EQ(Allocation({{"SLURM_GPUS_PER_NODE", "a100:4"}}), four_each);
  EXPECT_EQ(Allocation({}, "  Nodes=n[1-3] CPU_IDs=0 Mem=0 GRES=gpu(IDX:0-2,7)\n"), four_each);
  EXPECT_EQ(
      Allocation({{"SLURM_GPUS_ON_NODE", "3"}},
                 "   NumNodes=3 NumCPUs=3\n"
                 "     Nodes=n[1,3] CPU_IDs=0 Mem=0 GRES=gpu:a:2(IDX:0,3),nic:1,gpu:b:1(IDX:4)\n"
                 "     Nodes=n2 CPU_IDs=0 Mem=0 GRES=\n"),
      (Nodes{{"n1", 1, 3}, {"n2", 1, 0}, {"n3", 1, 3}}));
}

TEST(Slurm, FindsPmix) {
  EXPECT_EQ(FindPmixPlugin("MPI plugin types are...\n\tnone\n\tpmix\n\tpmi2\n"), "pmix");
  EXPECT_EQ(FindPmixPlugin("srun: MPI types are...\nsrun: pmix_v3\nsrun: none\n"), "pmix_v3");
  EXPECT_EQ(FindPmixPlugin("MPI plugin types are...\n\tnone\n\tpmi2\n"), "");
}

TEST(Banners, BecomeOneLineEach) {
  const std::string rule(74, '-');
  Banners banners;
  std::vector<std::string> others;
  for (const std::string& line : std::vector<std::string>{
           "before", rule, "It could not", "start.  Sorry.", "", "  Node:   a", rule, "after"}) {
    if (!banners.Take(line)) others.push_back(line);
  }
  EXPECT_THAT(others, ElementsAre("before", "after"));
  EXPECT_THAT(banners.Summaries(), ElementsAre("It could not start (Node: a)"));
}

TEST(Banners, MayHaveShortRulesAndNoBlankLine) {
  const std::string rule(60, '-');
  Banners banners;
  for (const std::string& line : std::vector<std::string>{
           rule, "It could not", "connect:", "  Local host:    a", "Try again.", rule}) {
    EXPECT_TRUE(banners.Take(line));
  }
  EXPECT_THAT(banners.Summaries(), ElementsAre("It could not connect (Local host: a)"));
}

TEST(Invocation, AShellReadsItsTextBack) {
  const Invocation invocation = {
      {"sh", "-c", R"(printf '%s|' "$A" "${HOME-unset}" "$@")", "-", "", "it's $a *", "b\nc"},
      {{"A", "x y"}, {"HOME", std::nullopt}}};
  EXPECT_EQ(OutputOf({"sh", "-c", invocation.ShellText()}, absl::Minutes(1)),
            "x y|unset||it's $a *|b\nc|\n");
}

}  // namespace
}  // namespace lockstep

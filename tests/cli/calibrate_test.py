"""`dtplan calibrate`, on logs of made-up systems in each layout that nccl-tests has printed."""

import csv
import json
import statistics
import unittest

from command_case import EXAMPLES, ROOT, CommandCase

PUBLIC_LOGS = ROOT.parent / "shared/data/nccl"
SIZES = [1 << power for power in range(10, 33, 2)]
HEADER = "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong\n"


def rank_lines(ranks, nodes, device="NVIDIA H100 80GB HBM3"):
    each = ranks // nodes
    return "".join(
        f"#  Rank {rank} Group  0 Pid 7 on n{rank // each} device {rank % each} [0x{rank % each}] {device}\n"
        for rank in range(ranks)
    )


def table(collective, ranks, times):
    shares = 1 if collective == "all_reduce" else ranks
    redop = "sum" if "reduce" in collective else "none"
    text = HEADER
    for size, time in zip(SIZES, times, strict=True):
        rate = size / time / 1e3
        bus = rate * (ranks - 1) / ranks * (2 if collective == "all_reduce" else 1)
        cells = f"{time:8.2f} {rate:7.2f} {bus:7.2f}"
        in_place = "N/A" if collective == "alltoall" else 0
        text += f"{size:12} {size // 4 // shares:12} float {redop} -1 {cells} 0 {cells} {in_place}\n"
    return text


def plain_times(latency_us=40, gb_per_s=100):
    return [latency_us + size / gb_per_s / 1e3 for size in SIZES]


def json_report(program="./build/all_gather_perf", wrong=0.0, failed=0):
    """What -J writes for two processes on two nodes, with four GPUs each."""

    def timed(size, time, wrong):
        rate = size / time / 1e3
        return {"time": time, "alg_bw": rate, "bus_bw": rate * 7 / 8, "nwrong": wrong}

    process = {"group": 0, "pid": 7, "device": 0, "device_hex": "0000:18:00", "device_info": "NVIDIA H200"}
    devices = [{"rank": 4 * node, "hostname": f"n{node}", **process} for node in range(2)]
    results = [
        {"size": size, "count": size // 32, "type": "float", "redop": "none", "root": "    -1"}
        | {"out_of_place": timed(size, time, 0.0), "in_place": timed(size, time + 1, wrong)}
        for size, time in zip(SIZES, plain_times(), strict=True)
    ]
    config = {"nthreads": 1, "ngpus": 4, "blocking_collectives": "false", "devices": devices}
    verdict = {"count": failed, "okay": "false" if failed else "true"}
    return json.dumps({"args": [program], "config": config, "results": results, "out_of_bounds": verdict})


def bench_report(gb_per_s=300, wrong=0, **keys):
    """What `dtplan bench --json` prints for eight ranks."""
    row = {"collective": "all_gather", "transport": "nccl", "ranks": 8, "wrong": wrong}
    times = plain_times(20, gb_per_s)
    rows = [row | {"bytes": size, "measured_us": time} for size, time in zip(SIZES, times, strict=True)]
    return json.dumps({"device": "NVIDIA H100", "shared": False, "kernels": [], "collectives": rows} | keys)


class Calibrate(CommandCase):
    def file(self, text, name="log.txt"):
        return self.write(name, text).name

    def report(self, *arguments):
        return self.answer("calibrate", *arguments)

    def rows(self, text, *flags):
        rows = self.report(self.file(text), "--no-fit", *flags)["rows"]
        return [
            tuple(row[key] for key in ("collective", "ranks", "nodes", "bytes", "measured_us"))
            for row in rows
        ]

    def test_every_layout_gives_its_rows(self):
        two = rank_lines(2, 1)
        old_ranks = "".join(f"#   Rank  {r} on n{r // 2} device  {r % 2} [0x05] V100\n" for r in range(4))
        cases = {
            "2017, in milliseconds": (
                old_ranks + "#  bytes  N  type  op  time  algbw  busbw  res  time  algbw  busbw  res\n"
                "  4000000  1000000  float  sum  0.250  16.00  24.00  0e+00  0.260  15.38  23.08  0e+00\n",
                ("all_reduce", 4, 2, 4000000, 250),
            ),
            "no redop or root": (
                "# size count type time algbw busbw error time algbw busbw error\n"
                "  4096  128  float  34.5  0.12  0.10  N/A  33.1  0.12  0.11  N/A\n",
                ("all_gather", 8, 1, 4096, 34.5),
            ),
            "a blank redop": (
                "# size count type redop time algbw busbw error time algbw busbw error\n"
                "  4096  128  float    17016  0.00  0.00  N/A  17033  0.00  0.00  N/A\n",
                ("alltoall", 8, 1, 4096, 17016),
            ),
            "a root alone, and a whole time": (
                two + "  4096  2048  half  0  12000  0.00  0.00  2e-07  12001  0.00  0.00  2e-07\n",
                ("broadcast", 2, 1, 4096, 12000),
            ),
            "launchers' tags, colours and a timestamp": (
                "[1,0]<stdout>:\x1b[32m# Collective test starting: reduce_scatter_perf\x1b[0m\r\n"
                "2025-01-02 10:00:01 "
                "0: 8192 128 bfloat16 sum -1 1.5e+06 0.00 0.00 0 9.1 0.00 0.00 0 10:00:02\r\n",
                ("reduce_scatter", 32, 4, 8192, 1.5e6),
            ),
            "a debug line that cuts a row": (
                two + "  64  16  float  sumnode1:51:51 [0] NCCL INFO Launch mode Parallel\n"
                "node1:51:70 [1] NCCL INFO Channel 00/02 :  0 1 2 3 4.5 6\n"
                "0:   21.50  0.00  0.00  0e+00  20.1  0.00  0.00  0e+00\n",
                ("all_reduce", 2, 1, 64, 21.5),
            ),
            "groups that ran at once": (
                "".join(
                    f"#  Rank {r} Group {r % 2} Pid 7 on n{r // 2} device {r % 2} [0x1] H100\n"
                    for r in range(6)
                )
                + "+ srun /opt/tests/sendrecv_perf -b 64\n"
                "  64 16 float sum -1 30.00 0.00 0.00 0 30.00 0.00 0.00 N/A\n",
                ("sendrecv", 3, 3, 64, 30),
            ),
        }
        for why, (text, row) in cases.items():
            with self.subTest(why):
                self.assertEqual(self.rows(text), [row])

    def test_tables_with_no_header_are_told_apart_by_their_columns(self):
        names = ("all_reduce", "all_gather", "reduce_scatter", "alltoall")
        rows = self.rows("".join(table(name, 32, plain_times()) for name in names), "--nodes", 8)
        self.assertEqual([row[:3] for row in rows], [(name, 32, 8) for name in names for _ in SIZES])

    def test_the_header_outranks_the_flags(self):
        text = (
            "# Collective test starting: all_gather_perf\n"
            + rank_lines(8, 2)
            + table("all_gather", 8, plain_times())
        )
        self.assertEqual(
            self.rows(text, "--collective", "AllReduce", "--nodes", 4)[0][:3], ("all_gather", 8, 2)
        )

    def test_a_fit_recovers_a_network_and_predicts_what_it_has_not_seen(self):
        truth = self.file(
            json.dumps({"base": "h100", "levels": [{}, {"gb_per_s": 11, "hop_us": 30}]}), "truth.json"
        )

        def measured(collective, ranks, nodes):
            devices = rank_lines(ranks, nodes)
            blank = self.file(devices + table(collective, ranks, plain_times()))
            times = [
                row["predicted_us"] for row in self.report(blank, "--no-fit", "--cluster", truth)["rows"]
            ]
            times[3] *= 5  # A stray row must not bend the fit.
            return self.file(devices + table(collective, ranks, times), collective)

        text = self.dtplan("calibrate", measured("all_reduce", 32, 4)).stdout
        self.assertRegex(text, r"all_reduce +32 +4 +12 +\d\d\.\d% +0\.\d%")
        fitted = self.read("cluster.json")
        self.assertAlmostEqual(fitted["levels"][1]["gb_per_s"], 11, delta=0.3)
        self.assertEqual(
            fitted["gpu"]["half_tflops"], self.report("log.txt", "--no-fit")["cluster"]["gpu"]["half_tflops"]
        )
        unseen = self.report(measured("all_gather", 64, 8), "--no-fit", "--cluster", "cluster.json")
        self.assertLess(unseen["median_error"], 0.05)
        self.dtplan("plan", EXAMPLES / "mlp.json", "--cluster", "cluster.json")

    def test_a_quick_all_reduce_on_two_nodes_leaves_the_networks_rate_alone(self):
        for gb_per_s, fitted in ((255, 48.4), (80, 10.3)):
            log = self.file(rank_lines(16, 2) + table("all_reduce", 16, plain_times(150, gb_per_s)))
            self.assertAlmostEqual(self.report(log)["cluster"]["levels"][1]["gb_per_s"], fitted, delta=1)

    def test_the_logs_choose_the_preset_and_the_size_of_a_node(self):
        log = self.file(rank_lines(8, 2, "NVIDIA A100-SXM4-40GB") + table("all_reduce", 8, plain_times()))
        cluster = self.report(log)["cluster"]
        self.assertEqual(cluster["name"], "a100-40gb, calibrated")
        self.assertEqual(cluster["levels"][0]["gpus"], 4)
        self.assertEqual([path.name for path in self.folder.iterdir()], [log])

    def test_each_model_of_gpu_has_its_own_figures(self):
        for device, gibibytes, peak, link in (
            ("NVIDIA H100 80GB HBM3", 79.18, 989, "nvlink"),
            ("NVIDIA H100 PCIe", 79.1, 756, "pcie"),
            ("NVIDIA H100 NVL", 92.6, 835, "pcie"),
            ("NVIDIA H200 NVL", 139.8, 835, "pcie"),
            ("NVIDIA GH200 480GB", 94.5, 989, "nvlink"),
            ("NVIDIA GH200 144G HBM3e", 142.5, 989, "nvlink"),
            ("NVIDIA GB200", 184, 2500, "nvlink"),
            ("A100-SXM4-40GB", 39.39, 312, "nvlink"),
            ("NVIDIA A100 80GB PCIe", 79.2, 312, "pcie4"),
            ("NVIDIA A100-PCIE-40GB", 39.39, 312, "pcie4"),
        ):
            with self.subTest(device):
                log = self.file(rank_lines(8, 2, device) + table("all_reduce", 8, plain_times()))
                cluster = self.report(log, "--no-fit", "-o", "cluster.json")["cluster"]
                gpu = cluster["gpu"]
                self.assertAlmostEqual(gpu["memory_bytes"] / 2**30, gibibytes, places=2)
                self.assertEqual((gpu["peak_half_tflops"], cluster["levels"][0]["name"]), (peak, link))
                self.assertLess(gpu["half_tflops"], 0.76 * peak)
                self.dtplan("plan", EXAMPLES / "mlp.json", "--cluster", "cluster.json")

    def test_a_gpu_with_no_figures_is_refused_unless_bench_measured_it(self):
        def log(device, name="log.txt"):
            return self.file(rank_lines(8, 1, device) + table("all_reduce", 8, plain_times(40, 10)), name)

        for device in ("NVIDIA RTX A1000", "NVIDIA H100 80GB HBM3 MIG 1g.10gb", "NVIDIA L20"):
            refusal = self.dtplan("calibrate", log(device), status=2).stderr
            self.assertIn(f"log.txt: dtplan has no figures for the {device}", refusal)
        self.report("log.txt", "--cluster", self.file(refusal[refusal.index("{") :], "start.json"))
        kernels = [
            {"name": "mm [8192, 8192] [8192, 8192], bfloat16", "measured_us": 5500},
            {"name": "add", "bytes": 7e8, "measured_us": 1000},
        ]
        keys = {"device": "NVIDIA L20", "memory_bytes": 44 << 30, "multiprocessors": 142, "collectives": []}
        cluster = self.report("log.txt", self.file(bench_report(kernels=kernels, **keys), "bench"))["cluster"]
        self.assertEqual((cluster["gpu"]["memory_bytes"], cluster["levels"][0]["name"]), (44 << 30, "pcie"))
        self.assertAlmostEqual(cluster["gpu"]["half_tflops"] * cluster["gpu"]["burst_speedup"], 205, delta=20)
        mixed = self.dtplan("calibrate", log("NVIDIA H100"), log("NVIDIA H100 PCIe", "other"), status=2)
        self.assertIn("log.txt is of the NVIDIA H100 and other of the NVIDIA H100 PCIe", mixed.stderr)

    def test_the_json_of_nccl_tests_is_read_as_its_table_is(self):
        wanted = [("all_gather", 8, 2, *row) for row in zip(SIZES, plain_times(), strict=True)]
        self.assertEqual(self.rows(json_report()), wanted)
        self.assertEqual(self.rows(json_report(program="renamed")), wanted)
        self.assertEqual(self.report(self.file(json_report()))["cluster"]["name"], "h200, calibrated")

    def test_a_run_that_gave_wrong_values_is_refused(self):
        def log(first, second, footer="", header=HEADER, statistics=""):
            cells = "34.5 0.12 0.12"
            row = f"4096 1024 float sum -1 {cells} {first} {statistics} {cells} {second} {statistics}\n"
            return rank_lines(2, 1) + header + row + footer

        old_header = HEADER.replace("#wrong", "error")
        for text, where in (
            (log(256, 0), "the row at line 4"),
            (log(0, "1.04858e+06"), "the row at line 4"),
            (log(0, 3, statistics="30.1 39.2 39.0 4.20"), "the row at line 4"),
            (log("2e-07", "nan", header=old_header), "the row at line 4"),
            (
                log("3e-02", "3e-02", "0: # Out of bounds values : 2 FAILED\n", old_header),
                "line 5 says FAILED",
            ),
            (json_report(wrong=5.0), "results[0].in_place.nwrong is 5"),
            (json_report(failed=1), "out_of_bounds.count is 1"),
            (bench_report(wrong=2), "collectives[0].wrong is 2"),
        ):
            with self.subTest(where):
                refusal = self.dtplan("calibrate", self.file(text), status=2).stderr
                self.assertIn(f"gave wrong values ({where}", refusal)
                self.assertFalse((self.folder / "cluster.json").exists())
        for text in (
            log(0, 0, "# Out of bounds values : 0 OK\n# Avg bus bandwidth : 0.12 FAILED\n"),
            log(0, "N/A", statistics="30.1 39.2 39.0 4.20"),
            log("2e-07", "1e+00", "# Out of bounds values : 0 OK\n", old_header),
        ):
            self.assertEqual(len(self.rows(text, "--collective", "all_reduce")), 1)

    def test_two_nodes_are_not_taken_for_one(self):
        def nodes(text, *flags):
            return {row[2] for row in self.rows(text, *flags)}

        self.assertEqual(nodes(bench_report(100, hosts=["a"] * 4 + ["b"] * 4)), {2})
        self.assertEqual(nodes(bench_report(400)), {1})
        for text in (bench_report(100), table("all_gather", 8, plain_times())):
            self.assertIn("it lists no hosts", self.dtplan("calibrate", self.file(text), status=2).stderr)
            self.assertEqual(nodes(text, "--nodes", 2), {2})

    def test_bench_output_sets_the_rates_of_kernels(self):
        product = "mm [8192, 8192] [8192, 8192], bfloat16"
        shared = "# dtplan bench, transport nccl; CUDA 13\n"
        shared += "# 2 ranks share 1 GPU(s), so these times are not a cluster's\n"
        text = (
            shared
            + rank_lines(2, 1)
            + table("all_reduce", 2, plain_times())
            + "# product  time  TFLOP/s  cuBLAS  share  target\n"
            f"# {product}  2.75 ms  400  402  99.5%  95% met\n"
            "# copy-bound op  time  GB/s  copy  share  target\n"
            "# add, bfloat16  800.0 us  1000  1010  99.0%  85% met\n"
        )
        kernels = [
            {"name": product, "flops": 2 * 8192**3, "measured_us": 2750},
            {"name": "add", "bytes": 8e8, "measured_us": 800},
        ]
        row = {"collective": "all_to_all", "transport": "nccl", "ranks": 4, "bytes": 4096, "measured_us": 15}
        as_json = {
            "device": "NVIDIA H100",
            "shared": False,
            "kernels": kernels,
            "collectives": [row, {**row, "transport": "symmetric"}],
        }
        for log, rows in ((text, 0), (json.dumps(as_json), 1)):
            report = self.report(self.file(log))
            self.assertEqual(len(report["rows"]), rows)
            self.assertAlmostEqual(
                report["cluster"]["gpu"]["half_tflops"] * report["cluster"]["gpu"]["burst_speedup"],
                410,
                delta=15,
            )
            self.assertAlmostEqual(report["cluster"]["gpu"]["memory_gb_per_s"], 1000, delta=15)

    def test_bad_input_is_named_and_nothing_is_written(self):
        vague = "  4096  128  float none -1  34.5  0.12  0.10  N/A  33.1  0.12  0.11  N/A\n"
        tiny = "  8  2  float sum -1  34.5  0.00  0.00  0  33.1  0.00  0.00  0\n"
        cases = [
            ("log.txt: it has no timings", "mpirun: command not found\n", []),
            ("log.txt: line 2: the log does not name its collective", "\n" + vague, []),
            ("give --ranks", tiny, ["--collective", "all_reduce"]),
            ("cannot be on 9 nodes", vague, ["--collective", "all-to-all", "--nodes", 9]),
            ("give one of all_reduce", vague, ["--collective", "gossip"]),
            ("log.txt is not a cluster", vague, ["--collective", "all_gather", "-o", "log.txt"]),
        ]
        for message, text, flags in cases:
            with self.subTest(message):
                self.assertIn(message, self.dtplan("calibrate", self.file(text), *flags, status=2).stderr)
                self.assertEqual([path.read_text() for path in self.folder.iterdir()], [text])

    @unittest.skipUnless(PUBLIC_LOGS.is_dir(), "the public logs are not beside the checkout")
    def test_public_logs_are_read_and_the_presets_are_near_them(self):
        errors = []
        for source in csv.DictReader((PUBLIC_LOGS / "SOURCES.tsv").read_text().splitlines(), delimiter="\t"):
            with self.subTest(source["file"]):
                flags = ["--no-fit", "--nodes", source["nodes"], "--cluster", source["gpu"].split()[0]]
                report = self.report(PUBLIC_LOGS / source["file"], *flags)
                read = {(row["collective"], row["ranks"], row["nodes"]) for row in report["rows"]}
                self.assertEqual(read, {(source["collective"], int(source["gpus"]), int(source["nodes"]))})
                errors.append(report["median_error"])
        self.assertLess(statistics.median(errors), 0.15)


if __name__ == "__main__":
    unittest.main()

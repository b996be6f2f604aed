"""
Align three read sets to the lambda phage genome, merge them and fetch the result.

The nodes need bowtie2 and samtools, and the worker needs Debian's bowtie2-examples.
"""

from airflow.sdk import DAG

from airflow_hpc_provider.operators.hpc import HpcOperator

EXAMPLES = "/usr/share/doc/bowtie2/examples"

with DAG(
    "alignment",
    params={"connection": "cluster", "results": "/tmp/alignment"},
    default_args={"hpc_conn_id": "{{ params.connection }}", "memory": "1G", "time_limit": "10m"},
):
    index = HpcOperator(
        task_id="index",
        upload_input_data=[f"{EXAMPLES}/reference/lambda_virus.fa.gz > genome.fa.gz"],
        command=["bowtie2-build", "--quiet", "genome.fa.gz", "genome"],
        outputs={"index": "genome.*.bt2"},
    )
    align = HpcOperator.partial(
        task_id="align",
        link_input_data=[index.output["index"]],
        script='bowtie2 -p "$HPC_CPUS" --reorder -x genome -U "$1.fq.gz" | samtools sort -o "$1.bam"',
        cpus=2,
        outputs={"bam": "*.bam"},
    ).expand_kwargs(
        [
            {"arguments": [name], "upload_input_data": [f"{EXAMPLES}/reads/{name}.fq.gz"], "tag": name}
            for name in ("longreads", "reads_1", "reads_2")
        ]
    )
    HpcOperator(
        task_id="merge",
        link_input_data=[align.output["bam"]],
        script="samtools merge merged.bam *.bam && samtools flagstat merged.bam | tee flagstat.txt",
        download_output_data=["merged.bam > {{ params.results }}/", "flagstat.txt > {{ params.results }}/"],
    )

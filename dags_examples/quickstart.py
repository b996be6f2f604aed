"""Count the words of a real file with two jobs and an array. Without a connection it runs on this machine."""

from airflow.sdk import DAG

from airflow_hpc_provider.operators.hpc import HpcOperator

with DAG(
    "quickstart",
    params={"connection": "hpc_default"},
    default_args={"hpc_conn_id": "{{ params.connection }}"},
):
    split = HpcOperator(
        task_id="split",
        upload_input_data=["data/cluster_notes.txt > text.txt"],
        script="""
            grep -o '[A-Za-z][A-Za-z]*' text.txt | tr A-Z a-z > words.txt
            split -n l/4 words.txt part_
        """,
        outputs={"parts": "part_*"},
        memory="200M",
        time_limit="5m",
    )
    count = HpcOperator(
        task_id="count",
        array=split.output["parts"],
        link_input_data=["$HPC_ITEM > words.txt"],
        script="sort words.txt | uniq -c > counts.txt",
        copy_output_data=["counts.txt > $SHARED/counts/$HPC_INDEX.txt"],
        memory="200M",
        time_limit="5m",
    )
    top = HpcOperator(
        task_id="top",
        link_input_data=["$SHARED/counts"],
        script="""
            awk '{ n[$2] += $1 } END { for (word in n) print n[word], word }' counts/* |
                sort -k1,1nr -k2 > all.txt
            head -5 all.txt | tee top.txt
        """,
        outputs={"top": "top.txt"},
        memory="200M",
        time_limit="5m",
    )
    count >> top
